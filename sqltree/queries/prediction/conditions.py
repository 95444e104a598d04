"""The SQL predicate for each branch of a split."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import reduce

from sqlglot import exp

from sqltree.model.schema import Column, find_column
from sqltree.model.tree import CategorySplit, Fallback, Model, RangeSplit, Split, Tree
from sqltree.queries.dialects import Dialect, TrainingDialect
from sqltree.queries.literals import quote_column
from sqltree.queries.prediction.conversion import ValueConverter, get_trees

type Outcome = int | Fallback
"""What a split does with a row: the index of a branch, or a fallback."""


class ConditionBuilder:
    """Builds predicates that are true for the rows they describe, and false or NULL otherwise.

    Args:
        model: The model or tree whose splits are tested.
        dialect: The SQL dialect.
        columns: The columns of the rows to test, or None if their types are unknown.
        source_name: The name of those rows in error messages.
        table_alias: The alias that qualifies their columns.
        share: Given a column name and its converted value, returns the expression to use for
            the value, such as a reference to an intermediate column.
        normalize_text: Whether text matches a category despite case and padding. If not, the
            predicates are for people to read, and `columns` default to the trained ones.
    """

    def __init__(
        self,
        model: Model | Tree,
        dialect: Dialect,
        columns: Sequence[Column] | None = None,
        *,
        source_name: str = "the table",
        table_alias: str | None = None,
        share: Callable[[str, exp.Expr], exp.Expr] = lambda name, value: value,
        normalize_text: bool = True,
    ) -> None:
        self.metadata, self.dialect = model.metadata, dialect
        self._columns, self._source_name, self._table_alias = columns, source_name, table_alias
        self._share, self._normalize_text = share, normalize_text
        self._values: dict[int, exp.Expr] = {}
        self._converters: dict[Column, ValueConverter] = {}
        self._constants: dict[Column, set[str]] = defaultdict(set)
        self._range_columns: set[Column] = set()
        for split in (node.split for tree in get_trees(model) for node in tree.nodes if node.split):
            column = model.features[split.feature].column
            if isinstance(split, RangeSplit):
                self._range_columns.add(column)
                self._constants[column].update(split.cuts)
            else:
                self._constants[column].update(*split.groups)
        if isinstance(model, Model):
            for index, column in enumerate(model.group_columns):
                keys = (key[index] for key in model.group_keys)
                self._constants[column].update(key for key in keys if key is not None)

    def build_value(self, feature: int) -> exp.Expr:
        """Return the converted value of the feature at index `feature`."""
        if feature not in self._values:
            trained = self._get_column(feature)
            value = self.convert_column(trained)
            is_bare = isinstance(value, exp.Column)
            name = self._get_stored_name(trained)
            self._values[feature] = value if is_bare else self._share(name, value)
        return self._values[feature].copy()

    def convert_column(self, trained: Column, *, is_target: bool = False) -> exp.Expr:
        """Return the stored column named like `trained`, converted to `trained`'s type.

        Args:
            trained: The column as the model knows it.
            is_target: Whether the values are class labels, which match as categories do.
        """
        if is_target:
            self._constants[trained].update(self.metadata.classes)
            self._converters.pop(trained, None)
        return self._get_converter(trained).convert_value(self._quote_stored_column(trained))

    def build_branch(self, split: Split, *outcomes: Outcome) -> exp.Expr:
        """Return whether `split` gives a row one of `outcomes`."""
        if isinstance(split, RangeSplit):
            branches = (each for each in outcomes if isinstance(each, int))
            terms = [self._build_range(split, each) for each in branches if each <= len(split.cuts)]
        else:
            terms = self._build_category_terms(split, outcomes)
        if split.missing in outcomes:
            terms.append(self._build_missing_test(split.feature))
        if not terms:
            return exp.false()
        return reduce(lambda left, right: exp.Or(this=left, expression=right), terms)

    def build_membership(self, value: exp.Expr, texts: Sequence[str], trained: Column) -> exp.Expr:
        """Return whether `value`, from `convert_column(trained)`, matches one of `texts`."""
        converter = self._get_converter(trained)
        operands = [operand for text in texts for operand in converter.get_operands(text)]
        return self.dialect.build_membership(value, operands, converter.operand_column)

    def build_unseen_test(self, feature: int) -> exp.Expr:
        """Return whether `feature` has a value that is none of the model's categories or levels."""
        trained = self._get_column(feature)
        if trained.levels:
            stored_value = self._quote_stored_column(trained)
            return self._get_converter(trained).build_unknown_level_test(stored_value)
        if not (categories := sorted(self._constants[trained])):
            return exp.false()
        return exp.Not(this=self.build_membership(self.build_value(feature), categories, trained))

    def build_category_constants(self, feature: int, category: str) -> list[exp.Expr]:
        """Return the constants that the value of `feature` can equal in rows of `category`."""
        converter = self._get_converter(self._get_column(feature))
        operands = converter.get_operands(category)
        return [self.dialect.build_operand(each, converter.operand_column) for each in operands]

    def has_distinct_categories(self, feature: int, categories: Collection[str]) -> bool:
        """Return whether the value of `feature` can match at most one of `categories`."""
        return self._get_converter(self._get_column(feature)).has_distinct_operands(categories)

    def build_threshold_lookup(
        self, feature: int, thresholds: Sequence[str], index: exp.Expr
    ) -> exp.Expr:
        """Return `thresholds[index]` as a constant to compare with the value of `feature`."""
        assert isinstance(self.dialect, TrainingDialect)
        converter = self._get_converter(self._get_column(feature))
        operands = [converter.get_operands(threshold)[-1] for threshold in thresholds]
        return self.dialect.index_constants(operands, converter.operand_column, index)

    def _get_column(self, feature: int) -> Column:
        return self.metadata.features[feature].column

    def _get_converter(self, trained: Column) -> ValueConverter:
        if trained not in self._converters:
            stored = None if self._normalize_text or trained.levels else trained
            if self._columns is not None:
                stored = find_column(self._columns, trained.name, self._source_name)
            # A split on missingness alone names no category.
            has_unlisted_categories = trained in self._range_columns or not self._constants[trained]
            self._converters[trained] = ValueConverter(
                self.dialect,
                trained,
                stored,
                self._constants[trained],
                extra_markers=self.metadata.reading_options.get("missing", ()),
                has_unlisted_categories=has_unlisted_categories and not trained.levels,
                normalize_text=self._normalize_text,
            )
        return self._converters[trained]

    def _get_stored_name(self, trained: Column) -> str:
        return (self._get_converter(trained).stored or trained).name

    def _quote_stored_column(self, trained: Column) -> exp.Expr:
        return quote_column(self._get_stored_name(trained), self._table_alias)

    def _build_missing_test(self, feature: int) -> exp.Expr:
        return exp.Is(this=self.build_value(feature), expression=exp.Null())

    def _build_range(self, split: RangeSplit, branch: int) -> exp.Expr:
        bounds: list[exp.Expr] = [
            operator(
                this=self.build_value(split.feature),
                expression=self.build_category_constants(split.feature, split.cuts[index])[-1],
            )
            for operator, index in ((exp.GT, branch - 1), (exp.LTE, branch))
            if 0 <= index < len(split.cuts)
        ]
        if not bounds:
            return exp.Not(this=self._build_missing_test(split.feature))
        return bounds[0] if len(bounds) == 1 else exp.And(this=bounds[0], expression=bounds[1])

    def _build_category_terms(
        self, split: CategorySplit, outcomes: Sequence[Outcome]
    ) -> list[exp.Expr]:
        """Return at most one predicate, for the non-missing values that get one of `outcomes`."""
        includes_unseen = split.unseen in outcomes
        # With unseen values included, the predicate excludes the other branches' categories.
        categories = [
            category
            for branch, group in enumerate(split.groups)
            if (branch in outcomes) != includes_unseen
            for category in group
        ]
        if not categories:
            is_present = exp.Not(this=self._build_missing_test(split.feature))
            return [is_present] if includes_unseen else []
        value, trained = self.build_value(split.feature), self._get_column(split.feature)
        is_listed = self.build_membership(value, categories, trained)
        if not includes_unseen:
            return [is_listed]
        is_equality = isinstance(is_listed, exp.EQ)
        return [exp.NEQ(**is_listed.args) if is_equality else exp.Not(this=is_listed)]
