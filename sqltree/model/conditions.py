"""The condition that a branch or a path puts on each feature."""

from dataclasses import dataclass
from itertools import chain

from sqltree.model.tree import RangeSplit, Split, Tree


@dataclass(frozen=True)
class RangeCondition:
    """The values above `low`, up to and including `high`. None is no bound."""

    feature: int
    missing: bool
    low: str | None = None
    high: str | None = None
    only_missing: bool = False

    def intersect_with(self, descendant: RangeCondition) -> RangeCondition:
        # A descendant's thresholds always lie within the range of its ancestors.
        return RangeCondition(
            self.feature,
            self.missing and descendant.missing,
            self.low if descendant.low is None else descendant.low,
            self.high if descendant.high is None else descendant.high,
            self.only_missing or descendant.only_missing,
        )


@dataclass(frozen=True)
class CategoryCondition:
    """The listed `values`, and, unless `others` is None, every value that is not in `others`."""

    feature: int
    missing: bool
    values: tuple[str, ...]
    others: tuple[str, ...] | None = None

    def intersect_with(self, descendant: CategoryCondition) -> CategoryCondition:
        missing = self.missing and descendant.missing
        if self.others is not None and descendant.others is not None:
            excluded = tuple(dict.fromkeys(self.others + descendant.others))
            return CategoryCondition(
                self.feature, missing, self._filter_values(descendant.values), excluded
            )
        if descendant.others is None:
            return CategoryCondition(self.feature, missing, self._filter_values(descendant.values))
        return CategoryCondition(self.feature, missing, descendant._filter_values(self.values))

    def _filter_values(self, values: tuple[str, ...]) -> tuple[str, ...]:
        listed = set(self.values if self.others is None else self.others)
        return tuple(value for value in values if (value in listed) == (self.others is None))


Condition = RangeCondition | CategoryCondition


def build_branch_condition(split: Split, *branches: int) -> Condition:
    """Return the condition for taking any of `branches`. Range branches must be adjacent."""
    missing = split.missing in branches
    if isinstance(split, RangeSplit):
        ranges = [branch for branch in branches if branch <= len(split.cuts)]
        if not ranges:
            return RangeCondition(split.feature, missing, only_missing=True)
        low, high = (
            split.cuts[index] if 0 <= index < len(split.cuts) else None
            for index in (min(ranges) - 1, max(ranges))
        )
        return RangeCondition(split.feature, missing, low, high)
    values = tuple(value for branch in branches for value in split.groups[branch])
    if split.unseen not in branches:
        return CategoryCondition(split.feature, missing, values)
    other_groups = (group for branch, group in enumerate(split.groups) if branch not in branches)
    return CategoryCondition(
        split.feature, missing, values, tuple(chain.from_iterable(other_groups))
    )


def merge_path_conditions(tree: Tree, *siblings: int) -> list[Condition]:
    """Return one condition per feature on the path to a node, or to any of several `siblings`.

    The conditions are in the order in which the path first tests each feature.
    """
    steps = [(parent, [branch]) for parent, branch in tree.get_path(siblings[0])]
    if steps:
        steps[-1][1].extend(tree.parents[sibling][1] for sibling in siblings[1:])
    merged: dict[int, Condition] = {}
    for parent, branches in steps:
        split = tree.nodes[parent].split
        assert split
        condition = build_branch_condition(split, *branches)
        ancestor = merged.get(split.feature)
        merged[split.feature] = intersect_conditions(ancestor, condition) if ancestor else condition
    return list(merged.values())


def intersect_conditions(ancestor: Condition, descendant: Condition) -> Condition:
    """Return the intersection of two conditions on one feature along a path."""
    if isinstance(ancestor, RangeCondition):
        assert isinstance(descendant, RangeCondition)
        return ancestor.intersect_with(descendant)
    assert isinstance(descendant, CategoryCondition)
    return ancestor.intersect_with(descendant)
