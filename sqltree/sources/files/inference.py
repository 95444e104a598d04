"""Infers each column's type and loads the file into a temporary table, usually in one scan.

Parsers are selected on a sample, and every cell is validated as it is loaded. Only the columns
that fail validation are profiled in full.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sqlglot import exp

from sqltree.engines.base import Engine
from sqltree.engines.duckdb_session import INPUT_ERROR_PREFIX
from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.expressions import build_alias, build_column, build_number, build_select
from sqltree.queries.literals import build_string
from sqltree.queries.prediction.conversion import TEXT_MISSING_MARKERS
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.files import parsers
from sqltree.sources.files.formats import TextTable, build_cell
from sqltree.sources.files.options import ReadOptions, format_option
from sqltree.sources.files.parsers import TEXT, ValueParser, fill_cell_template

Convention = tuple[str, str]

_MIN_SAMPLE_ROWS = 100
_MAX_SAMPLE_ROWS = 1_000
_SAMPLE_CELLS = 20_000
# A sample with fewer values says too little about the rest of its column.
_MIN_SAMPLE_VALUES = 20
# With at most this many distinct values, "3+" among 0, 1 and 2 is a category and not a typo.
_LOW_CARDINALITY = 12
_MAX_TYPO_SHARE = 0.05
_MAX_LOW_CARDINALITY_TYPOS = 2
_MAX_SUGGESTED_MARKERS = 3
_MAX_MERGED_CARDINALITY = 1_000
_TEXT_TYPES = (DataType.TEXT, DataType.UUID, DataType.UNSUPPORTED)

# These are cell templates; see `fill_cell_template`.
# Most cells parse as they are, so they are neither trimmed nor compared with the markers.
_VALIDATED_VALUE = f"""coalesce($value, CASE WHEN $is_present THEN coalesce($trimmed_value,
    error('{INPUT_ERROR_PREFIX}The file changed while it was being read.')) END)"""
_ALTERS_TEXT = "bool_or(CAST($value AS TEXT) IS DISTINCT FROM nullif($cell, ''))"
# DuckDB reads two-digit years up to 68 as 20xx. From 40, 19xx is as likely.
_AMBIGUOUS_DATE = """min(CASE WHEN regexp_full_match(trim($cell),
    '([^:]*[-/. ])?([45][0-9]|6[0-8])([-/. ].*)?') THEN $cell END)"""
_DIGIT_SUMMARY = """[bool_and(regexp_full_match($cell, '[0-9]{1,18}') OR NOT $is_present),
    bool_or($cell = '0'), count(DISTINCT CASE WHEN $is_present THEN length($cell) END) > 1]"""


class ParseStatistics(NamedTuple):
    """Counts over the non-missing cells of one column."""

    value_count: int
    distinct_count: int
    example: str
    invalid: Mapping[ValueParser, tuple[int, list[str]]]
    """For each parser, the number of cells that it rejects, and a few distinct ones."""

    def filter_valid(self, candidates: Iterable[ValueParser]) -> list[ValueParser]:
        """Return those `candidates` that parse every cell."""
        return [parser for parser in candidates if not self.invalid[parser][0]]


class TableLoader:
    """Loads a `TextTable` into a typed temporary table.

    Args:
        engine: The engine that holds the table.
        text: The cells of the file.
        options: The options of `read`.
        expected: The required type of some columns, by index.
    """

    def __init__(
        self, engine: Engine, text: TextTable, options: ReadOptions, expected: Mapping[int, Column]
    ) -> None:
        self._engine, self._text, self._expected, self.options = engine, text, expected, options
        self._tables = TemporaryTables(engine)
        self._rows = _mask_missing(text, options.missing)
        self._default_parsers = parsers.create_parsers(options)
        self._statistics: dict[int, ParseStatistics] = {}
        self.selection = dict.fromkeys(text.nested_indexes, parsers.NESTED)
        self.selection |= {i: TEXT for i, column in expected.items() if column.kind in _TEXT_TYPES}
        indexes = (index for index in range(len(text.names)) if index not in self.selection)
        self._candidates = dict.fromkeys(indexes, self._default_parsers)
        for index in self._candidates.keys() & expected.keys():
            self._candidates[index] = parsers.filter_parsers(self._default_parsers, expected[index])
        self._verbatim_tables: dict[frozenset[int], exp.Table] = {}
        self.cautions: dict[int, str] = {}
        self.table = self._tables.table("file")
        self._load_table()
        self.normalized = {} if options.keep_text else self._normalize_text()

    def load_verbatim(self, indexes: frozenset[int]) -> exp.Table:
        """Return a table in which the columns at `indexes` reproduce the text of their cells.

        A column keeps its inferred type only if casting it to text restores every cell.
        """
        if indexes not in self._verbatim_tables:
            results = self.compute_aggregates(_ALTERS_TEXT, indexes, self._rows)
            altered = [index for index in indexes if results[index]]
            tables = TemporaryTables(self._engine) if altered else self._tables
            if altered:
                tables.write("file", self._build_query(altered))
            self._verbatim_tables[indexes] = tables.table("file")
        return self._verbatim_tables[indexes]

    def compute_aggregates(
        self, template: str, indexes: Collection[int], rows: exp.Expr
    ) -> dict[int, Any]:
        """Compute the aggregate cell `template` over `rows`, for the columns at `indexes`."""
        items = [fill_cell_template(template, build_cell(i), self._get_parser(i)) for i in indexes]
        [results] = self._engine.run(build_select(items, rows)) if items else [()]
        return dict(zip(indexes, results, strict=True))

    def _get_parser(self, index: int) -> ValueParser:
        return TEXT if self.selection[index].kind is DataType.TEXT else self.selection[index]

    def _load_table(self) -> None:
        size = min(max(_SAMPLE_CELLS // len(self._text.names), _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        sample = build_select([exp.Star()], self._rows).limit(size, copy=False)
        is_partial = self._tables.write("sample", sample) == size
        self._profile_columns(self._tables.table("sample"), list(self._candidates))
        self._tables.drop("sample")
        unverified = set(self._candidates) if is_partial else set()
        pending = [i for i in unverified if self._statistics[i].value_count < _MIN_SAMPLE_VALUES]
        pending += [i for i in unverified - set(pending) if self.selection[i].failure]
        while True:
            self._profile_columns(self._rows, pending)
            unverified -= set(pending)
            try:
                self._tables.write("file", self._build_query())
                break
            except InputError:
                typed = [index for index in unverified if self._get_parser(index) is not TEXT]
                found = self.compute_aggregates(f"bool_or({parsers.IS_INVALID})", typed, self._rows)
                if not (pending := [index for index in typed if found[index]]):
                    raise
        if revised := self._check_centuries() | self._check_leading_zeros():
            self.selection |= revised
            self._tables.write("file", self._build_query())

    def _build_query(self, verbatim: Collection[int] = ()) -> exp.Select:
        items = []
        for index in range(len(self._text.names)):
            parser = parsers.VERBATIM if index in verbatim else self._get_parser(index)
            template = "$value" if parser.kind in _TEXT_TYPES else _VALIDATED_VALUE
            value = fill_cell_template(template, build_cell(index), parser)
            items.append(build_alias(value, build_cell(index).name))
        return build_select(items, self._rows)

    def _profile_columns(self, rows: exp.Expr, indexes: Sequence[int]) -> None:
        """Compute the statistics of some columns over `rows`, then select every parser again."""
        if not indexes:
            return
        used = (parser for index in indexes for parser in self._candidates[index])
        profiled = list(dict.fromkeys([*self._default_parsers, *used, parsers.NUMBER_OR_DATE_LIKE]))
        query = fill_template(
            "files/parse_statistics",
            len(profiled),
            rows=rows.copy(),
            indexes=exp.Array(expressions=[build_number(index) for index in indexes]),
            cells=exp.Array(expressions=[build_cell(index) for index in indexes]),
            is_present=fill_cell_template("$is_present", build_column("cell")),
            value_k=[parser.build_value(build_column("cell")) for parser in profiled],
            example_count=_MAX_SUGGESTED_MARKERS + 1,
        )
        empty = ParseStatistics(0, 0, "", dict.fromkeys(profiled, (0, [])))
        self._statistics |= dict.fromkeys(indexes, empty)
        for index, value_count, distinct_count, example, *rest in self._engine.run(query):
            pairs = zip(rest[: len(profiled)], rest[len(profiled) :], strict=True)
            invalid = dict(zip(profiled, pairs, strict=True))
            self._statistics[index] = ParseStatistics(value_count, distinct_count, example, invalid)
        # A column that is valid under only one decimal mark or date order decides for the others.
        alternatives = (
            _group_by_convention(statistics.filter_valid(self._default_parsers))
            for statistics in self._statistics.values()
        )
        conventions = {key for group in alternatives if len(group) == 1 for key in group}
        self.selection |= {i: self._select_parser(i, conventions) for i in self._candidates}

    def _select_parser(self, index: int, conventions: set[Convention]) -> ValueParser:
        statistics = self._statistics[index]
        valid = statistics.filter_valid(self._candidates[index])
        if not statistics.value_count:
            return valid[0] if index in self._expected else TEXT
        if not valid:
            return self._handle_invalid_cells(index)
        alternatives = _group_by_convention(valid)
        if len(alternatives) < 2:
            return valid[0]
        agreed = conventions & alternatives.keys()
        delimiter = self._text.delimiter
        if valid[0] is parsers.FLOAT and (delimiter == "," or (delimiter != ";" and not agreed)):
            return parsers.FLOAT
        if len(agreed) == 1:
            return alternatives[agreed.pop()]
        example = statistics.example
        advice = " or ".join(
            format_option(k, _adapt_date_format(v, example)) for k, v in alternatives
        )
        return replace(TEXT, failure=f"holds ambiguous values such as {example!r}. Give {advice}.")

    def _handle_invalid_cells(self, index: int) -> ValueParser:
        """Select text, unless a few typos would turn numbers or dates into categories."""
        statistics, expected = self._statistics[index], self._expected.get(index)
        typed = (parser for parser in self._candidates[index] if parser.kind is not DataType.TEXT)
        closest = min(typed, key=lambda parser: statistics.invalid[parser][0])
        count, examples = statistics.invalid[closest]
        is_varied = statistics.distinct_count > _LOW_CARDINALITY
        are_typos = count <= _MAX_TYPO_SHARE * statistics.value_count and (
            is_varied or count <= _MAX_LOW_CARDINALITY_TYPOS
        )
        looks_typed = is_varied and statistics.filter_valid([parsers.NUMBER_OR_DATE_LIKE])
        if not (expected or are_typos or looks_typed):
            return TEXT
        kind = (expected or closest).kind
        values = "numbers" if kind.is_number else f"{kind}s"
        remedies = ["Correct such cells"]
        if len(examples) <= _MAX_SUGGESTED_MARKERS:
            remedies.append(f"give {format_option('missing', examples)}")
        if not expected:
            remedies.append(f"give {format_option('types', {self._text.names[index]: 'text'})}")
        if count == statistics.value_count:
            remedies.append("describe their format with `decimal` or `date_format`")
            values = values if expected else "numbers or dates"
        problem = f"{'must' if expected else 'appears to'} hold {values}, but holds {examples[0]!r}"
        return replace(TEXT, failure=f"{problem}. {', or '.join(remedies)}.")

    def _check_centuries(self) -> dict[int, ValueParser]:
        """Return a failure for each column of dates with an ambiguous two-digit year."""
        indexes = [index for index, parser in self.selection.items() if parser.infers_century]
        failures = {}
        for index, example in self.compute_aggregates(_AMBIGUOUS_DATE, indexes, self._rows).items():
            if example:
                _, order = self.selection[index].convention or ("", "%d/%m/%Y")
                advice = format_option("date_format", _adapt_date_format(order, example))
                problem = f"holds dates such as {example!r}, whose century is unclear"
                remedy = f"Write four-digit years, or give {advice} to read years up to 68 as 20xx"
                failures[index] = replace(TEXT, failure=f"{problem}. {remedy}.")
        return failures

    def _check_leading_zeros(self) -> dict[int, ValueParser]:
        """Select integers for zero-padded amounts, which differ from codes by including a `0`."""
        codes = (index for index, parser in self.selection.items() if parser is parsers.DIGIT_CODE)
        indexes = [i for i in codes if self._statistics[i].distinct_count > _LOW_CARDINALITY]
        summaries, revised = self.compute_aggregates(_DIGIT_SUMMARY, indexes, self.table), {}
        for index, (are_integers, has_zero, lengths_vary) in summaries.items():
            name = self._text.names[index]
            if are_integers and has_zero:
                revised[index] = parsers.PADDED_INTEGER
            elif are_integers and lengths_vary:
                self.cautions[index] = (
                    f"The column {name!r} has leading zeros, so it was read as text. "
                    f"If it holds amounts, give {format_option('types', {name: 'number'})}."
                )
        return revised

    def _normalize_text(self) -> dict[int, exp.Expr]:
        """Return expressions that remove missing-value markers and merge variant spellings."""
        indexes = [i for i, each in self.selection.items() if each in (TEXT, parsers.DIGIT_CODE)]
        sizes = self.compute_aggregates("approx_count_distinct($cell)", indexes, self.table)
        small = [index for index in indexes if sizes[index] <= _MAX_MERGED_CARDINALITY]
        histograms = self.compute_aggregates("histogram($cell)", small, self.table)
        normalized: dict[int, exp.Expr] = {}
        for index in indexes:
            counts = histograms.get(index, dict.fromkeys(TEXT_MISSING_MARKERS, 1)) or {}
            markers = _find_missing_markers(counts)
            merges = _find_variants({k: n for k, n in counts.items() if k not in markers})
            arms = [exp.If(this=build_string(text), true=exp.Null()) for text in sorted(markers)]
            arms += [exp.If(this=build_string(k), true=build_string(v)) for k, v in merges.items()]
            cell = build_cell(index)
            normalized[index] = exp.Case(this=cell, ifs=arms, default=cell.copy()) if arms else cell
            if merges:
                pairs = [f"{text!r} into {canonical!r}" for text, canonical in merges.items()]
                listed = ", ".join(pairs[:5]) + (f" and {len(pairs) - 5} more" * (len(pairs) > 5))
                self.cautions[index] = (
                    f"Variant spellings in the column {self._text.names[index]!r} were merged: "
                    f"{listed}. Give {format_option('keep_text', True)} to keep them apart."
                )
        return normalized


def requires_verbatim_text(categories: Collection[str]) -> bool:
    """Return whether reading a file's text normally would alter or merge a model's `categories`."""
    is_altered = any(text != text.strip() or text in TEXT_MISSING_MARKERS for text in categories)
    return is_altered or bool(_find_variants(dict.fromkeys(categories, 2)))


def _mask_missing(text: TextTable, markers: Sequence[str]) -> exp.Expr:
    if not markers:
        return text.rows
    # A long IN list can become a join, which would reorder the rows.
    template = "CASE WHEN NOT list_contains([$markers], trim($cell)) THEN $cell END"
    literals = [build_string(marker.strip()) for marker in markers]
    cells = map(build_cell, range(len(text.header)))
    items = (
        build_alias(fill_expression(template, cell=c, markers=literals), c.name) for c in cells
    )
    return build_select(items, text.rows)


def _group_by_convention(valid: Sequence[ValueParser]) -> dict[Convention, ValueParser]:
    """Return the first parser of each convention, or none if the preferred parser needs none."""
    groups: dict[Convention, ValueParser] = {}
    for parser in valid if valid and valid[0].convention else ():
        if parser.convention:
            groups.setdefault(parser.convention, parser)
    return groups


def _adapt_date_format(date_format: str, example: str) -> str:
    """Give `date_format` the separator and the year length of `example`."""
    date = example.partition(" ")[0]
    adapted = date_format.replace("/", "-" if "-" in date else "." if "." in date else "/")
    return adapted if date[-4:].isdigit() else adapted.replace("%Y", "%y")


def _find_missing_markers(values: Collection[str]) -> set[str]:
    """Return the markers among `values`. Among codes, `NA` is Namibia or North America."""
    markers = set(values) & TEXT_MISSING_MARKERS
    others = set(values) - markers
    code_count = sum(bool(re.fullmatch("[A-Z]{2}", text)) for text in others)
    are_codes = 2 * code_count > len(others) or others & {"EU", "EMEA", "APAC", "LATAM"}
    return markers - {"NA"} if are_codes else markers


def _find_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map values that differ only in case, width or a final period to the most frequent one."""
    is_identifier = len(counts) > max(_LOW_CARDINALITY, sum(counts.values()) / 2)
    groups = defaultdict(list)
    for text in () if is_identifier else sorted(counts, key=lambda text: (-counts[text], text)):
        key = unicodedata.normalize("NFKC", text).lower().rstrip(".\0")
        # Repetitions of one letter, such as the genotypes `aa` and `Aa`, are distinct codes.
        if len(set(key)) > 1:
            groups[key].append(text)
    return {text: group[0] for group in groups.values() for text in group[1:]}
