"""Generates docs/api.md from the docstrings, and docs/commands.md from the click commands."""

import ast
import dataclasses
import inspect
import re
import textwrap
from annotationlib import Format
from functools import cached_property
from itertools import pairwise
from typing import get_origin

import click

import sqltree
from sqltree.cli import main
from sqltree.estimators.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sqltree.sources.database import Database
from sqltree.sources.source import Source

EXPORTS = [getattr(sqltree, name) for name in sqltree.__all__]
FUNCTIONS = [each for each in EXPORTS if inspect.isfunction(each)]
CLASSES = [each for each in EXPORTS if inspect.isclass(each)]
ESTIMATORS = [each for each in CLASSES if issubclass(each, BaseEstimator)]
EXCEPTIONS = [each for each in CLASSES if issubclass(each, Exception)]
MIXINS = {"Classifiers": ClassifierMixin, "Regressors": RegressorMixin}
# A source's other members are the interface between the package's own modules.
SOURCE_MEMBERS = ("holdout", "folds", "df")
NOTICE = "Generated from {} by `SQLTREE_UPDATE_DOCS=1 pytest tests/test_docs.py`."


def list_result_types():
    """Yield the package's classes that a public function or method returns, and subclasses."""
    methods = (member for _, member in inspect.getmembers(BaseEstimator, inspect.isfunction))
    for member in (*FUNCTIONS, *methods):
        if not member.__name__.startswith("_"):
            annotation = member.__annotations__["return"]
            result_type = get_origin(annotation) or annotation
            is_ours = getattr(result_type, "__module__", "").startswith("sqltree")
            if is_ours and result_type not in (Database, Source):
                yield from (result_type, *result_type.__subclasses__())


RESULT_TYPES = list(dict.fromkeys(list_result_types()))


def list_members(owner):
    """Return the public methods and properties of the class `owner` by name, in source order."""
    members = {
        name: member
        for base in reversed(owner.__mro__)
        if base.__module__.startswith("sqltree") and (base is owner or owner not in RESULT_TYPES)
        for name, member in vars(base).items()
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property | cached_property))
    }
    if owner is Source:
        return {name: members[name] for name in SOURCE_MEMBERS}
    if owner in MIXINS.values():
        return {name: members[name] for name in members if not hasattr(BaseEstimator, name)}
    return members


def list_public_members():
    """Yield the name and object of each function, constructor, method and property of the API."""
    yield from ((each.__name__, each) for each in (*FUNCTIONS, *ESTIMATORS))
    for owner in (BaseEstimator, *MIXINS.values(), Database, Source, *RESULT_TYPES):
        for name, member in list_members(owner).items():
            yield f"{owner.__name__}.{name}", member


def get_signature(member):
    """Return the signature of `member` without `self` and annotations."""
    parameters = inspect.signature(member, annotation_format=Format.STRING).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def get_parameter_names(member):
    return list(get_signature(member).parameters) if callable(member) else []


def parse_docstring(member):
    """Return the text outside the `Args:` section, and that section's entries by parameter."""
    text = inspect.cleandoc(member.__doc__ or "") + "\n"
    match = re.search(r"^Args:\n((?:    .*\n)+)", text, re.MULTILINE)
    if not match:
        return text.strip(), {}
    entries = re.findall(r"^    \*{0,2}(\w+):(.*\n(?:     .*\n)*)", match[1], re.MULTILINE)
    description = re.sub(r"\n{3,}", "\n\n", text.replace(match[0], "")).strip()
    return description, {name: " ".join(entry.split()) for name, entry in entries}


def list_fields(owner):
    """Return the docstring of each public field of the dataclass `owner`. It may be empty."""
    if not dataclasses.is_dataclass(owner):
        return {}
    [definition] = ast.parse(inspect.getsource(owner)).body
    return {
        statement.target.id: " ".join(following.value.value.split())
        if isinstance(following, ast.Expr)
        else ""
        for statement, following in pairwise([*definition.body, None])
        if isinstance(statement, ast.AnnAssign) and not statement.target.id.startswith("_")
    }


def render_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def render_callable(name, member):
    description, entries = parse_docstring(member)
    signature = textwrap.fill(f"{name}{get_signature(member)}", 100, subsequent_indent="    ")
    yield from (f"### `{name}`", f"```py\n{signature}\n```", description)
    if entries:
        yield render_table(["Parameter", "Meaning"], [[f"`{k}`", v] for k, v in entries.items()])


def render_members(owner, prefix, *, with_fields=False):
    members = list_members(owner)
    attributes = list_fields(owner) if with_fields else {}
    for name, member in members.items():
        if not callable(member):
            attributes[name] = " ".join(parse_docstring(member)[0].split())
    if attributes:
        rows = [[f"`{name}`", text] for name, text in attributes.items()]
        yield render_table(["Attribute", "Meaning"], rows)
    for name, member in members.items():
        if callable(member):
            yield from render_callable(f"{prefix}.{name}", member)


def build_api_page():
    blocks = ["# Python API", NOTICE.format("the docstrings")]
    for title, members in {"Functions": FUNCTIONS, "Estimators": ESTIMATORS}.items():
        blocks.append(f"## {title}")
        for member in members:
            blocks += render_callable(f"sqltree.{member.__name__}", member)
    for title, owner in {"All estimators": BaseEstimator, **MIXINS}.items():
        blocks += [f"## {title}", *render_members(owner, "model")]
    for owner in (Database, Source, *RESULT_TYPES):
        blocks += [f"## `{owner.__name__}`", parse_docstring(owner)[0]]
        blocks += render_members(owner, owner.__name__, with_fields=not issubclass(owner, Source))
    rows = [[f"`sqltree.{each.__name__}`", each.__doc__.splitlines()[0]] for each in EXCEPTIONS]
    blocks += ["## Errors and warnings", render_table(["Class", "Meaning"], rows)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def build_commands_page():
    root = click.Context(main, info_name="sqltree")
    commands = dict(sorted(main.commands.items()))
    summaries = [
        [f"[`{name}`](#sqltree-{name})", command.get_short_help_str(200)]
        for name, command in commands.items()
    ]
    blocks = [
        "# Commands",
        NOTICE.format("the command definitions"),
        "Results go to stdout. Progress, warnings and traced SQL go to stderr. The exit code is 0 "
        "on success,\n1 for a data or database error, 2 for a usage error and 130 after Ctrl-C.",
        render_table(["Command", "Purpose"], summaries),
    ]
    for name, command in commands.items():
        context = click.Context(command, info_name=name, parent=root)
        options = (each for each in command.params if isinstance(each, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        blocks += [
            f"## sqltree {name}",
            f"```text\nsqltree {name} {' '.join(command.collect_usage_pieces(context))}\n```",
            inspect.cleandoc(command.help).replace("\b\n", ""),
            render_table(["Option", "Meaning"], [[f"`{flag}`", text] for flag, text in records]),
        ]
    return "\n\n".join(blocks) + "\n"
