"""Describe conditions, predictions and fit notes with the user's column names and values.

Wherever a function takes `list_width`, longer value lists are truncated. None disables that.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from sqltree.model.conditions import (
    CategoryCondition,
    Condition,
    RangeCondition,
    build_branch_condition,
    merge_path_conditions,
)
from sqltree.model.schema import Feature, Metadata
from sqltree.model.tree import CategorySplit, Fallback, Model, Node, RangeSplit, Split, Tree
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_amount,
    format_count,
    format_name,
    format_number,
    format_percent,
    format_value,
    get_display_width,
)

ALL_ROWS = "all rows"
LIST_WIDTH = 66
_MAX_UNNEGATED_VALUES = 3
_DISJUNCTION_SUFFIXES = (" or missing", " or unseen")
_FALLBACK_DESCRIPTIONS = {
    None: "takes the branch with the most rows, unless another branch names it",
    Fallback.STAY: "stops at the node and takes its prediction, unless a branch names it",
    Fallback.SPREAD: "goes down every branch, in proportion to the branches' rows",
}


def format_branch(tree: Tree, node_id: int, list_width: int | None = LIST_WIDTH) -> str:
    """Format the condition that leads to `node_id` from its parent.

    Values absent from training are mentioned only if they do not take the largest branch.
    """
    if node_id not in tree.parents:
        return ALL_ROWS
    parent_id, branch = tree.parents[node_id]
    parent = tree.nodes[parent_id]
    assert parent.split
    condition = build_branch_condition(parent.split, branch)
    takes_unseen = isinstance(condition, CategoryCondition) and condition.others is not None
    if not (condition.missing or takes_unseen):
        return format_condition(tree, condition, list_width)
    siblings = (tree.nodes[child] for child in parent.children if child != node_id)
    if all(sibling.rows < tree.nodes[node_id].rows for sibling in siblings):
        return format_condition(tree, omit_unobserved_missing(tree, condition), list_width)
    text = format_condition(tree, condition, list_width)
    if takes_unseen and isinstance(condition, CategoryCondition):
        return text if is_exclusion_shorter(condition) else f"{text} or unseen"
    return text


def format_path(tree: Tree, *sibling_ids: int, list_width: int | None = LIST_WIDTH) -> list[str]:
    """Format the conditions that lead to any of `sibling_ids`, merged to one per feature."""
    return [
        format_condition(tree, omit_unobserved_missing(tree, condition), list_width)
        for condition in merge_path_conditions(tree, *sibling_ids)
    ] or [ALL_ROWS]


def format_terminal_conditions(
    tree: Tree, node_id: int, list_width: int | None = LIST_WIDTH
) -> list[str]:
    """Format the conditions for a row to end at `node_id`: a leaf, or a split with a fallback."""
    path, split = format_path(tree, node_id, list_width=list_width), tree.nodes[node_id].split
    return [*(path if node_id else ()), format_fallback(tree, split)] if split else path


def format_fallback(tree: Tree, split: Split) -> str:
    """Format the condition for the values that have no branch in `split`."""
    routes = get_fallback_routes(split).items()
    kinds = [kind for kind, route in routes if isinstance(route, Fallback)]
    return f"{format_name(tree.features[split.feature].name)} is {' or '.join(kinds)}"


def get_fallback_routes(split: Split) -> dict[str, int | Fallback]:
    """Return where `split` sends "missing" values and, if it is categorical, "unseen" values."""
    unseen = {"unseen": split.unseen} if isinstance(split, CategorySplit) else {}
    return {"missing": split.missing} | unseen


def format_split(tree: Tree, split: Split, list_width: int | None = LIST_WIDTH) -> str:
    """Format a binary `split` as its first branch, and a multiway one as its branch count."""
    name = format_name(tree.features[split.feature].name)
    if isinstance(split, CategorySplit) and not split.groups:
        # A rival on a high-cardinality feature stores no categories.
        return f"{name} (by category)"
    branch_count = len(split.cuts) + 1 if isinstance(split, RangeSplit) else len(split.groups)
    if isinstance(split.missing, int):
        branch_count = max(branch_count, split.missing + 1)
    if branch_count > 2:
        return f"{name}, {branch_count:,} ways"
    condition = omit_unobserved_missing(tree, build_branch_condition(split, 0))
    return format_condition(tree, condition, list_width)


def format_group_conditions(model: Model, tree_index: int) -> list[str]:
    """Format the conditions that select the tree at `tree_index`. Empty if not grouped."""
    if not model.is_grouped:
        return []
    names = [format_name(column.name) for column in model.group_columns]
    if tree_index == len(model.group_keys):
        return [f"{names[0] if len(names) == 1 else f'({", ".join(names)})'} is unseen"]
    key = model.group_keys[tree_index]
    return [
        f"{name} is missing" if value is None else f"{name} = {format_value(value, column)}"
        for name, column, value in zip(names, model.group_columns, key, strict=True)
    ]


def join_conditions(conditions: Sequence[str]) -> str:
    """Join the formatted `conditions` with "and"."""
    return " and ".join(parenthesize_conditions(conditions))


def parenthesize_conditions(conditions: Sequence[str]) -> list[str]:
    """Parenthesize each disjunction in `conditions`, so that they can be joined with "and"."""
    return [
        f"({text})" if len(conditions) > 1 and text.endswith(_DISJUNCTION_SUFFIXES) else text
        for text in conditions
    ]


def omit_unobserved_missing(tree: Tree | Model, condition: Condition) -> Condition:
    """Drop "or missing" from `condition` if its feature had no missing value in training."""
    has_missing = tree.features[condition.feature].has_missing
    return condition if has_missing else replace(condition, missing=False)


def format_condition(
    tree: Tree | Model, condition: Condition, list_width: int | None = LIST_WIDTH
) -> str:
    """Format `condition`, such as `30 < age <= 45 or missing`."""
    feature = tree.features[condition.feature]
    name = format_name(feature.name)
    if isinstance(condition, RangeCondition):
        takes_values = not condition.only_missing
        text = _format_range(feature, condition) if takes_values else ""
    else:
        takes_values = is_exclusion_shorter(condition)
        text = _format_categories(feature, condition, list_width)
    if not text:
        return f"{name} is not missing" if takes_values else f"{name} is missing"
    return f"{text} or missing" if condition.missing else text


def _format_range(feature: Feature, condition: RangeCondition) -> str:
    name = format_name(feature.name)
    bounds = (condition.low, condition.high)
    low, high = (bound and format_value(bound, feature.column) for bound in bounds)
    if low and high:
        return f"{low} < {name} <= {high}"
    if (threshold := condition.low or condition.high) is None:
        return ""
    if feature.is_binary and not feature.column.levels and 0 <= float(threshold) < 1:
        return f"{name} = {1 if low else 0}"
    return f"{name} > {low}" if low else f"{name} <= {high}"


def _format_categories(
    feature: Feature, condition: CategoryCondition, list_width: int | None
) -> str:
    name, is_negated = format_name(feature.name), is_exclusion_shorter(condition)
    categories = (condition.others if is_negated else condition.values) or ()
    values = [format_value(category, feature.column) for category in categories]
    if len(values) > 1:
        return f"{name} {'not in' if is_negated else 'in'} {{{format_list(values, list_width)}}}"
    return f"{name} {'!=' if is_negated else '='} {values[0]}" if values else ""


def is_exclusion_shorter(condition: CategoryCondition) -> bool:
    """Return whether `condition` is displayed as the list of the categories that it excludes."""
    if condition.others is None or not condition.values:
        return False
    limit = max(len(condition.others), _MAX_UNNEGATED_VALUES)
    return not condition.others or len(condition.values) > limit


def format_list(items: Sequence[str], list_width: int | None) -> str:
    """Join `items` if they fit in `list_width`, else the first few and a count of the rest."""
    offsets = list(accumulate(get_display_width(item) + 2 for item in items))
    if list_width is None or len(items) <= 2 or offsets[-1] <= list_width:
        return ", ".join(items)
    shown_count = max(1, bisect(offsets, list_width * 0.6))
    return f"{', '.join(items[:shown_count])}, +{len(items) - shown_count:,} more"


def format_class_names(model: Model | Tree) -> list[str]:
    """Format each class label of `model`."""
    return [format_value(label, model.target) for label in model.classes]


def format_largest_classes(
    class_names: Sequence[str], node: Node, limit: int, excluded: int | None = None
) -> list[str]:
    """Format the `limit` largest classes of `node` with their shares, except index `excluded`."""
    shares = node.shares
    indexes = [index for index, share in enumerate(shares) if share and index != excluded]
    indexes.sort(key=lambda index: -shares[index])
    return [f"{class_names[index]} {format_percent(shares[index], 0)}" for index in indexes[:limit]]


def format_prediction(tree: Tree, node: Node) -> str:
    """Format the class or the number that `node` predicts."""
    if node.label is None:
        return format_target_value(tree, node.estimate[0])
    return format_value(tree.classes[node.label], tree.target)


def format_target_value(tree: Tree, number: float) -> str:
    """Format `number` at the target's precision, with at least two significant digits."""
    deviation = tree.nodes[0].variance ** 0.5
    return format_number(number, min(deviation, abs(number) * 10) or deviation)


def format_rows(metadata: Metadata, amount: float) -> str:
    """Format `amount` as a row count, or as a weight if the fit had sample weights."""
    return f"weight {format_amount(amount)}" if metadata.weighted else format_count(amount, "row")


def format_title(model: Model | Tree) -> str:
    """Format the estimator's name and the target of `model`."""
    learner = escape_control_characters(model.metadata.learner)
    return f"{learner} for {format_name(model.target.name)}"


def format_summary(model: Model | Tree) -> str:
    """Format the training size, the leaf count and the depth of `model`."""
    trees = model.trees if isinstance(model, Model) else (model,)
    size = format_rows(model.metadata, trees[-1].nodes[0].rows).replace("weight", "total weight")
    if isinstance(model, Model) and model.is_ensemble:
        # An ensemble's roots count samples of the training rows, not the table.
        size = format_count(len(trees), "tree")
    elif isinstance(model, Model) and model.is_grouped:
        size += f", {format_count(len(model.group_keys), 'group')}"
        trees = trees[:-1]
    leaves = format_count(sum(len(tree.leaves) for tree in trees), "leaf", "leaves")
    return f"{size}, {leaves}, depth {max((max(tree.depths) for tree in trees), default=0)}"


def build_routing_notes(*trees: Tree) -> list[str]:
    """Describe where `trees` send the values that no condition mentions."""
    kinds_by_fallback: dict[Fallback | None, set[str]] = defaultdict(set)
    for split in [node.split for tree in trees for node in tree.nodes if node.split]:
        for kind, route in get_fallback_routes(split).items():
            kinds_by_fallback[route if isinstance(route, Fallback) else None].add(kind)
    # If such values stop by default, each branch that takes them says so itself.
    kinds_by_fallback[None] -= kinds_by_fallback[Fallback.STAY]
    return [
        f"{'A' if 'missing' in kinds else 'An'} {' or '.join(sorted(kinds))} value {description}."
        for fallback, description in _FALLBACK_DESCRIPTIONS.items()
        if (kinds := kinds_by_fallback[fallback])
    ]


def build_decision_notes(metadata: Metadata) -> list[str]:
    """Describe the decision rule in `metadata`, unless it is the most probable class."""
    if metadata.threshold is not None and metadata.positive is not None:
        label = format_value(metadata.classes[metadata.positive], metadata.target)
        return [f"The prediction is {label} if its probability is at least {metadata.threshold}."]
    if metadata.decision_costs:
        return ["Predictions follow the class weights and costs. Shares are as counted."]
    return []


def build_data_notes(metadata: Metadata, list_width: int | None = LIST_WIDTH) -> list[str]:
    """Describe the rows and columns that the fit excluded, according to `metadata`."""
    notes = []
    if metadata.rows_without_target:
        rows = format_count(metadata.rows_without_target, "row")
        notes.append(f"Left out: {rows} with no {format_name(metadata.target.name)}.")
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in metadata.left_out:
        names_by_reason[escape_control_characters(reason)].append(format_name(name))
    return notes + [
        f"Left out: {format_list(names, list_width)} ({reason})."
        for reason, names in names_by_reason.items()
    ]


def format_cautions(metadata: Metadata) -> list[str]:
    """Format each caution in `metadata` as one line."""
    return [f"Caution: {escape_control_characters(caution)}" for caution in metadata.cautions]
