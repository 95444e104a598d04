"""The rule that converts a stored value to a trained feature, for every source and dialect.

A stored value matches, is missing, or makes the query fail. Where the stored type is known, the
conversion is chosen here. Where it is not, as in SQL exported for a table name, the same
conversions become the arms of a CASE on the value's type.
"""

import math
import re
import struct
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType, fold_case
from sqltree.model.tree import CategorySplit, Model, Tree
from sqltree.queries.dialects import Dialect
from sqltree.queries.dialects.base import DATETIME_TYPES, SINGLE_LINE, SPACES, build_case
from sqltree.queries.expressions import build_cast, build_number
from sqltree.queries.template import fill_expression

TEXT_MISSING_MARKERS = frozenset(
    (
        *("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "?", "\\N"),
        *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
    )
)
"""Missing in a text column. `None`, `-` and `Nan` are absent, since they are common values."""
MISSING_MARKERS = frozenset(
    ("", "n.a.", "nat", "none", "-", "--", ".", *map(str.lower, TEXT_MISSING_MARKERS))
)
"""Missing in a column of any other type, ignoring case."""

_BOOLEAN_WORDS = {1: ("true", "t", "yes", "y"), 0: ("false", "f", "no", "n")}
_NUMBER_TYPES = (DataType.INTEGER, DataType.FLOAT32, DataType.FLOAT64, DataType.DECIMAL)
_TIME_TYPES = (DataType.TIME, DataType.TIME_NS)
_OTHER_TEMPORAL_TYPES = (DataType.TIME_TZ, DataType.INTERVAL)
_TEMPORAL_TYPES = (*DATETIME_TYPES, *_TIME_TYPES, *_OTHER_TEMPORAL_TYPES)
_NON_TEXT_TYPES = (*_NUMBER_TYPES, DataType.BOOLEAN, *_TEMPORAL_TYPES)
_TEXT = Column("", DataType.TEXT)
_DOUBLE = Column("", DataType.FLOAT64)
_DOUBLE_DIGITS = 15

type _Arm = tuple[exp.Expr | None, exp.Expr]


class CategoryMatcher:
    """Maps each category of a text feature to the normalized stored values that match it.

    SQL normalizes a value by trimming spaces and lowering A to Z, which all databases can do
    identically. Unicode case and normal forms, numbers and booleans are enumerated here instead.

    Args:
        categories: All categories of the feature that the model names.
    """

    def __init__(self, categories: Collection[str]) -> None:
        self._keys = {category: _normalize_text(category) for category in categories}
        key_counts = Counter(self._keys.values())
        self._key_counts = key_counts
        self.ambiguous_keys = sorted(key for key, count in key_counts.items() if count > 1)
        """The keys of several categories. A value with such a key is compared exactly."""
        self.is_padded = len({each.strip(SPACES) for each in categories}) < len(categories)
        """Whether two categories differ only in padding."""
        self._alternatives: dict[str, list[str]] = defaultdict(list)
        self._add_alternatives({each: _list_unicode_forms(each) for each in categories})
        booleans = _list_boolean_forms(self._keys)
        numbers = {each: _list_number_forms(key) for each, key in self._keys.items()}
        forms = {each: [*numbers[each], *booleans.get(each, ())] for each in categories}
        self.conflicting_categories = self._add_alternatives(forms)
        """Categories that the same number or boolean would match."""
        self.accepts_numbers = any(forms.values()) and not self.conflicting_categories
        self.accepts_dates = any(re.fullmatch(r"\d{4}-\d\d-\d\d", key) for key in key_counts)

    def get_keys(self, category: str) -> list[str]:
        """Return the converted values that match `category`."""
        key = self._keys.get(category) or _normalize_text(category)
        if key in self.ambiguous_keys:
            key = category if self.is_padded else category.strip(SPACES)
        return [key, *self._alternatives.get(category, ())]

    def _add_alternatives(self, forms: Mapping[str, Sequence[str]]) -> list[str]:
        """Register each form that identifies one category. Return categories that share one."""
        owners = defaultdict(list)
        for category, alternatives in sorted(forms.items()):
            for form in dict.fromkeys(alternatives):
                owners[form].append(category)
        for form, categories in owners.items():
            if len(categories) == 1 and form not in self._key_counts:
                self._alternatives[categories[0]].append(form)
        return next((categories for categories in owners.values() if len(categories) > 1), [])


@dataclass(frozen=True)
class ValueConverter:
    """Converts one column's stored values, and builds the constants to compare them with."""

    dialect: Dialect
    trained: Column
    stored: Column | None
    """The column at scoring time, or None if its type is unknown."""
    constants: Collection[str] = ()
    """The thresholds or categories that the model compares the value with."""
    extra_markers: Collection[str] = ()
    """The missing-value markers that the model's training file was read with."""
    has_unlisted_categories: bool = False
    """Whether training rows can have reached a split with a category outside `constants`."""
    normalize_text: bool = True
    """Whether text matches despite case and padding. If not, it is compared exactly."""

    def convert_value(self, value: exp.Expr) -> exp.Expr:
        """Return `value` as the splits compare it: NULL if it is missing."""
        kind = self.trained.kind
        if self.trained.levels and not (self.stored and self.stored.levels):
            indexes = [
                exp.If(this=self.dialect.build_operand(key, _TEXT), true=build_number(index))
                for index, level in enumerate(self.trained.levels)
                for key in self._matcher.get_keys(level)
            ]
            return exp.Case(this=self.convert_text(value), ifs=indexes)
        if kind in (DataType.TEXT, DataType.UUID):
            return self.convert_text(value)
        if kind is DataType.BOOLEAN:
            return self._convert_boolean(value)
        if not kind.is_number:
            return self._convert_temporal(value)
        number = self._convert_number(value)
        for marker in filter(_list_number_forms, self.extra_markers):
            number = exp.Nullif(this=number, expression=self.dialect.build_double(float(marker)))
        return number

    @cached_property
    def operand_column(self) -> Column:
        """The column whose type the constants have in comparisons."""
        is_exact = self._stored_type in (DataType.INTEGER, DataType.DECIMAL) or self._exceeds_double
        return _DOUBLE if self.trained.kind is DataType.DECIMAL and not is_exact else self.trained

    def get_operands(self, constant: str) -> list[str]:
        """Return the converted values that equal `constant`. Numbers are in ascending order."""
        if self.trained.kind is DataType.FLOAT32:
            # A float32 becomes a double either through its decimal digits or through its bits.
            return [repr(each) for each in sorted({float(constant), _round_to_float32(constant)})]
        if self.trained.kind in (DataType.TEXT, DataType.UUID) and self.normalize_text:
            return self._matcher.get_keys(constant)
        return [constant]

    def has_distinct_operands(self, constants: Collection[str]) -> bool:
        """Return whether a converted value can equal at most one of `constants`."""
        kind, stored = self.trained.kind, self._stored_type
        if kind in (DataType.INTEGER, DataType.DECIMAL) and stored and stored.is_float:
            convert = _round_to_float32 if stored is DataType.FLOAT32 else float
            return len(set(map(convert, constants))) == len(constants)
        return self.dialect.get_supported_column(self.trained).kind is kind

    def convert_text(self, value: exp.Expr) -> exp.Expr:
        """Return `value` as text that equals a `CategoryMatcher` key of its category."""
        dialect, matcher = self.dialect, self._matcher
        text = dialect.cast_to_binary_text(value.copy())
        if not self.normalize_text:
            return text
        if matcher.is_padded and dialect.ignores_trailing_spaces:
            raise InputError(
                f"{dialect.title} ignores trailing spaces, and some categories of "
                f"{self.trained.name!r} differ only in padding. Fit on the trimmed column."
            )
        trimmed = dialect.trim_spaces(text.copy())
        key = dialect.lower_ascii(trimmed.copy())
        arms: list[_Arm] = []
        if not self.has_unlisted_categories:
            categories = {each.strip(SPACES) for each in self.trained.levels or self.constants}
            markers = {"", *TEXT_MISSING_MARKERS, *map(str.strip, self.extra_markers)} - categories
            arms.append((dialect.build_membership(trimmed, sorted(markers), _TEXT), exp.Null()))
        arms += self._format_non_text(value)
        if matcher.ambiguous_keys:
            is_ambiguous = dialect.build_membership(key, matcher.ambiguous_keys, _TEXT)
            arms.append((is_ambiguous, text if matcher.is_padded else trimmed))
        return dialect.apply_binary_collation(_build_conversion(arms, key))

    def build_unknown_level_test(self, value: exp.Expr) -> exp.Expr:
        """Return whether the stored `value` of an ordered category is none of its levels."""
        keys = [key for level in self.trained.levels for key in self._matcher.get_keys(level)]
        return exp.Not(this=self.dialect.build_membership(self.convert_text(value), keys, _TEXT))

    @cached_property
    def _matcher(self) -> CategoryMatcher:
        return CategoryMatcher(self.trained.levels or self.constants)

    @property
    def _stored_type(self) -> DataType | None:
        if not self.stored:
            return None
        # Exact comparisons are for people to read, so they trust the column's declared type.
        is_trusted = not self.normalize_text and self.stored.kind not in _TEMPORAL_TYPES
        return self.stored.kind if self.dialect.has_static_types or is_trusted else None

    @cached_property
    def _exceeds_double(self) -> bool:
        """Whether a constant has too many digits to be compared as a double."""
        if self.trained.kind not in (DataType.INTEGER, DataType.DECIMAL):
            return False
        numbers = map(Decimal, self.constants)
        return any(
            abs(number) >= 10**_DOUBLE_DIGITS or number != Decimal(f"{number:.{_DOUBLE_DIGITS}g}")
            for number in numbers
        )

    def _format_non_text(self, value: exp.Expr) -> Iterator[_Arm]:
        """Yield the CASE arms for a text feature that is stored as another type."""
        dialect, matcher, stored = self.dialect, self._matcher, self._stored_type
        if matcher.conflicting_categories and stored in (*_NUMBER_TYPES, DataType.BOOLEAN):
            first, second, *_ = matcher.conflicting_categories
            raise InputError(
                f"The column {self.trained.name!r} has the type {stored}, which cannot "
                f"distinguish the category {first!r} from {second!r}. Load that column as text."
            )
        test_type = partial(self._test_type, value, is_text_feature=True)
        rejected = set(_NON_TEXT_TYPES)
        if matcher.accepts_numbers:
            # A boolean needs no arm: its text is one of the keys.
            rejected -= {*_NUMBER_TYPES, DataType.BOOLEAN}
            guard = self._reject_inexact_text(value, _TEXT)
            number = _build_conversion(guard, dialect.format_number(value.copy()))
            yield test_type(_NUMBER_TYPES), number
        if matcher.accepts_dates and (date := dialect.format_date(value.copy())):
            rejected.remove(DataType.DATE)
            yield test_type([DataType.DATE]), date
        if not self.has_unlisted_categories and (test := test_type(sorted(rejected))):
            is_rejected = fill_expression("$test AND $value IS NOT NULL", test=test, value=value)
            problem = "must be stored as text to match the categories of the model"
            yield is_rejected, self._build_error(problem, value, _TEXT)

    def _convert_number(self, value: exp.Expr) -> exp.Expr:
        dialect, stored = self.dialect, self._stored_type
        is_exact_type = stored is DataType.DECIMAL and not self.trained.kind.is_float
        if stored is DataType.BOOLEAN:
            return build_cast(value, "INT")
        if stored is DataType.INTEGER or is_exact_type:
            return dialect.remove_nan(value, stored)
        if self._exceeds_double:
            return self._convert_wide_number(value)
        # A float32 0.1 exceeds the double 0.1, so it is converted through its decimal digits,
        # unless the constants are float32 values themselves. Decimals round correctly that way.
        binary_types = [DataType.INTEGER, DataType.FLOAT64]
        is_float32 = (_round_to_float32(each) == float(each) for each in self.constants)
        if self.trained.kind is DataType.FLOAT32 or all(is_float32):
            binary_types.append(DataType.FLOAT32)
        if self.stored and stored and stored.is_number:
            number = dialect.remove_nan(value, stored)
            if stored in binary_types:
                return number
            if 0 < self.stored.precision <= _DOUBLE_DIGITS:
                return dialect.cast_to_double(number)
            parsed = dialect.cast_to_double(build_cast(number, "TEXT"))
            return _build_conversion(self._reject_inexact_text(value, _DOUBLE), parsed)
        double = dialect.remove_nan(dialect.cast_to_double(value.copy()), DataType.FLOAT64)
        arms = [(self._test_type(value, binary_types), double)]
        if DataType.FLOAT32 not in binary_types:
            arms += self._reject_inexact_text(value, _DOUBLE)
        words = {number: words[:1] for number, words in _BOOLEAN_WORDS.items()}
        return _build_conversion([*arms, *self._parse_text(value, _DOUBLE, words)])

    def _convert_wide_number(self, value: exp.Expr) -> exp.Expr:
        """Convert a number without passing it through a double."""
        stored = self._stored_type
        if stored and stored.is_number:
            return self.dialect.remove_nan(value, stored)
        integer_digits = max(Decimal(each).adjusted() for each in self.constants) + 2
        scale = max(self.trained.scale, min(_DOUBLE_DIGITS, 38 - integer_digits))
        decimal = Column(self.trained.name, DataType.DECIMAL, 38, scale)
        if stored or not self.dialect.has_static_types:
            return _build_conversion(
                [(self._test_type(value, _NUMBER_TYPES), value), *self._parse_text(value, decimal)]
            )
        # No single SQL type holds every wide number, so the column must be numeric already.
        arms = [
            (self._test_type(value, _NUMBER_TYPES), self.dialect.remove_nan(value.copy(), None)),
            (
                fill_expression("$value IS NOT NULL", value=value),
                self._build_error(
                    "must be stored as a number", value, Column("", DataType.DECIMAL)
                ),
            ),
        ]
        return _build_conversion(arms)

    def _convert_boolean(self, value: exp.Expr) -> exp.Expr:
        stored = self._stored_type
        if stored is DataType.BOOLEAN:
            return value
        if stored and stored.is_number:
            return self.dialect.cast_to_boolean(self.dialect.remove_nan(value, stored))
        if not stored and not self.dialect.has_boolean_text:
            return build_cast(value, "BOOLEAN")
        direct = (self._test_type(value, [DataType.BOOLEAN]), build_cast(value.copy(), "INT"))
        number = _build_conversion([direct, *self._parse_text(value, _DOUBLE, _BOOLEAN_WORDS)])
        return self.dialect.cast_to_boolean(number)

    def _convert_temporal(self, value: exp.Expr) -> exp.Expr:
        kind, stored = self.dialect.get_supported_column(self.trained).kind, self._stored_type
        if stored is self.trained.kind or (stored is None and kind in _OTHER_TEMPORAL_TYPES):
            return value
        family = next((each for each in (DATETIME_TYPES, _TIME_TYPES) if kind in each), ())
        if stored and stored in family:
            return self.dialect.cast_temporal(value, stored, self.trained)
        types_by_cast = defaultdict(list)
        for each in family:
            types_by_cast[self.dialect.cast_temporal(value.copy(), each, self.trained)].append(each)
        arms = [(self._test_type(value, types), cast) for cast, types in types_by_cast.items()]
        return _build_conversion([*arms, *self._parse_text(value, self.trained)])

    def _parse_text(
        self, value: exp.Expr, column: Column, words: Mapping[int, Sequence[str]] | None = None
    ) -> list[_Arm]:
        """Return the CASE arms that read the text of `value` as `column`'s type, or fail."""
        dialect = self.dialect
        text = dialect.trim_spaces(dialect.cast_to_binary_text(value.copy()))
        lowered = exp.Lower(this=text.copy())
        arms: list[_Arm] = [
            dialect.build_parser(lowered if column.kind.is_number else text, column)
        ]
        for number, texts in (words or {}).items():
            arms.append((dialect.build_membership(lowered, texts, _TEXT), build_number(number)))
        markers = {*MISSING_MARKERS, *map(_normalize_text, self.extra_markers)}
        is_unreadable = exp.Not(this=dialect.build_membership(lowered, sorted(markers), _TEXT))
        problem = f"must hold values of type {self.trained.kind}"
        return [*arms, (is_unreadable, self._build_error(problem, value, column))]

    def _test_type(
        self, value: exp.Expr, kinds: Collection[DataType], *, is_text_feature: bool = False
    ) -> exp.Expr | None:
        """Return whether `value` has one of the types `kinds`, or None if it cannot."""
        if self._stored_type:
            return exp.true() if self._stored_type in kinds else None
        if is_text_feature:
            return self.dialect.build_non_text_test(value.copy(), kinds)
        return self.dialect.build_type_test(value.copy(), kinds)

    def _reject_inexact_text(self, value: exp.Expr, column: Column) -> list[_Arm]:
        error = self._build_error("must not be a float whose text is rounded", value, column)
        return [(self.dialect.build_inexact_text_test(value.copy()), error)]

    def _build_error(self, problem: str, value: exp.Expr, column: Column) -> exp.Expr:
        message = f"Column {self.trained.name} {problem}, but holds: ".replace("\0", "")
        return self.dialect.build_error(
            message, self.dialect.cast_to_binary_text(value.copy()), column
        )


def get_trees(model: Model | Tree) -> tuple[Tree, ...]:
    """Return the trees of `model`, or `model` itself if it is a tree."""
    return model.trees if isinstance(model, Model) else (model,)


def collect_text_categories(model: Model | Tree) -> dict[int, set[str]]:
    """Return the categories that the splits of `model` name, by index of text feature."""
    categories: dict[int, set[str]] = defaultdict(set)
    for split in (node.split for tree in get_trees(model) for node in tree.nodes):
        if not isinstance(split, CategorySplit):
            continue
        if model.features[split.feature].column.kind is DataType.TEXT:
            categories[split.feature].update(*split.groups)
    return dict(categories)


def _build_conversion(arms: Iterable[_Arm], default: exp.Expr | None = None) -> exp.Expr:
    """Return a CASE that takes two lines per arm, so that exported SQL is mostly the tree."""
    arms = list(arms)
    for node in filter(None, [default, *(*arm for arm in arms)]):
        node.meta[SINGLE_LINE] = True
    return build_case(arms, default)


def _normalize_text(text: str) -> str:
    return fold_case(text.strip(SPACES))


def _list_unicode_forms(category: str) -> list[str]:
    """Return the keys of `category` in its usual cases, both composed and decomposed."""
    if category.isascii():
        return []
    text = unicodedata.normalize("NFC", category.strip(SPACES))
    cases = (text, text.lower(), text.upper(), text.title(), text.capitalize())
    return [
        fold_case(unicodedata.normalize(form, each)) for each in cases for form in ("NFC", "NFD")
    ]


def _list_number_forms(key: str) -> list[str]:
    """Return how `Dialect.format_number` writes `key`, if that is a plain decimal number."""
    if not (match := re.fullmatch(r"(?:\+|(-))?0*([0-9]+)(?:\.(?=[0-9])([0-9]*?)0*)?", key)):
        return []
    sign, integer, fraction = match.groups("")
    return [f"{sign}{integer}.{fraction}" if fraction else str(int(sign + integer))]


def _list_boolean_forms(keys: Mapping[str, str]) -> dict[str, list[str]]:
    """Return how a boolean column holds each category, if the categories look like booleans."""
    numbers = {
        category: number
        for category, key in keys.items()
        for number, words in _BOOLEAN_WORDS.items()
        if key in (*words, str(number))
    }
    # `F` beside `M` is not false.
    if len(set(numbers.values())) < 2 and len(numbers) < len(keys):
        return {}
    return {each: [_BOOLEAN_WORDS[number][0], str(number)] for each, number in numbers.items()}


def _round_to_float32(text: str) -> float:
    with suppress(OverflowError):
        return float(struct.unpack("f", struct.pack("f", float(text)))[0])
    return math.copysign(math.inf, float(text))
