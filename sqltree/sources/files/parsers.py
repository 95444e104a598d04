"""SQL expressions that parse the text of a cell as a number, boolean, date or time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.literals import build_string, cast_to_column_type
from sqltree.queries.prediction.conversion import MISSING_MARKERS
from sqltree.queries.template import Placeholder, fill_expression
from sqltree.sources.files.options import ReadOptions


@dataclass(frozen=True, eq=False)
class ValueParser:
    """One text format of one type."""

    kind: DataType
    template: str
    """An expression for the value of `$cell`, which is NULL for text in any other format."""
    arguments: Mapping[str, Placeholder] = field(default_factory=dict)
    convention: tuple[str, str] | None = None
    """The option and value that it assumes, if another value would change the result."""
    infers_century: bool = False
    failure: str = ""
    """Why type inference failed, if it did. Such a column is text, and using it is an error."""

    def build_value(self, cell: exp.Expr) -> exp.Expr:
        """Build the expression that parses the text expression `cell`."""
        return fill_expression(self.template, 0, cell=cell, **self.arguments)


def _create_regex_parser(kind: DataType, pattern: str, value: str) -> ValueParser:
    template = f"CASE WHEN regexp_full_match($cell, $pattern) THEN {value} END"
    return ValueParser(kind, template, {"pattern": build_string(pattern)})


TEXT = ValueParser(DataType.TEXT, "nullif(nfc_normalize(trim($cell)), '')")
VERBATIM = ValueParser(DataType.TEXT, "nullif($cell, '')")
NESTED = ValueParser(DataType.UNSUPPORTED, "CAST($cell AS JSON)")
# A cast alone would round 2.7 and strip the zeros from 007.
INTEGER = ValueParser(
    DataType.INTEGER,
    "CASE WHEN CAST(TRY_CAST($cell AS BIGINT) AS TEXT) = $cell THEN TRY_CAST($cell AS BIGINT) END",
)
DIGIT_CODE = _create_regex_parser(DataType.TEXT, r"\d+", "$cell")
PADDED_INTEGER = _create_regex_parser(DataType.INTEGER, r"[-+]?\d+", "TRY_CAST($cell AS BIGINT)")
FLOAT = ValueParser(
    DataType.FLOAT64,
    "CASE WHEN NOT contains($cell, '_') THEN TRY_CAST($cell AS DOUBLE) END",
    convention=("decimal", "."),
)
_STRICT_BOOLEAN = ValueParser(
    DataType.BOOLEAN, "CASE lower($cell) WHEN 'true' THEN TRUE WHEN 'false' THEN FALSE END"
)
_LENIENT_BOOLEAN = ValueParser(DataType.BOOLEAN, "TRY_CAST($cell AS BOOLEAN)")

IS_INVALID = "CASE WHEN $value IS NULL THEN $is_present AND $trimmed_value IS NULL END"
"""A cell template that is true if the parser rejects a cell that is not missing."""
_IS_PRESENT = "NOT list_contains(string_split($markers, '|'), lower($text))"

_SPACES = " \u00a0\u202f\u2019'"
_MINUS = "-\u2212"
_CURRENCY = "$€£¥"
_FORMATTED_NUMBER = """CASE WHEN regexp_full_match($cell, $pattern) THEN TRY_CAST(
    CASE WHEN regexp_matches($cell, $negative) THEN '-' ELSE '' END
    || replace(translate(regexp_extract($cell, $pattern, 1), $grouping, ''), ',', '.')
    || CASE WHEN contains($cell, '%') THEN 'e-2' ELSE '' END AS {type}) END"""

_DATE_TYPES = (DataType.DATE, DataType.TIMESTAMP, DataType.TIMESTAMP_TZ)
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
_TIME_ZONE = r"(Z| UTC|[-+]\d\d(:?\d\d)?)"
ISO_PARSERS = tuple(
    _create_regex_parser(kind, pattern, f"TRY_CAST($cell AS {type_name})")
    for kind, type_name, pattern in (
        (DataType.DATE, "DATE", _ISO_DATE),
        (DataType.TIMESTAMP, "TIMESTAMP", f"{_ISO_DATE}([T ]{_TIME})?"),
        (DataType.TIMESTAMP_TZ, "TIMESTAMPTZ", f"{_ISO_DATE}[T ]{_TIME}{_TIME_ZONE}"),
        (DataType.TIME, "TIME", r"([01]?\d|2[0-3]):\d\d(:\d\d(\.\d+)?)?"),
    )
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_SLASHED_DATE = r"\d\d?[-/]\d\d?[-/](\d\d|\d{4})"
_DOTTED_DATE = r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
_NAMED_DATE = r"\d\d?[- ][A-Za-z]{3,9}[- ](\d\d|\d{4})|[A-Za-z]{3,9} \d\d?, \d{4}"
# Each is a pattern, its formats and its convention. %y precedes %Y, which reads 24 as the year 24.
_DATE_FORMATS = (
    (_SLASHED_DATE, ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"), "%d/%m/%Y"),
    (_SLASHED_DATE, ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"), "%m/%d/%Y"),
    (r"\d\d[-/]\d\d[-/]\d\d", ("%y/%m/%d", "%y-%m-%d"), "%y/%m/%d"),
    (
        rf"{_DOTTED_DATE}|{_NAMED_DATE}|{_ISO_DATE}",
        (
            *("%d.%m.%y", "%d.%m.%Y", "%d-%b-%y", "%d-%b-%Y", "%d %b %y", "%d %b %Y", "%d %B %Y"),
            *("%b %d, %Y", "%B %d, %Y", "%Y-%m-%d", "%Y/%m/%d"),
        ),
        None,
    ),
)

_UNITS = "mm|cm|m|km|in|ft|mg|g|kg|lb|lbs|oz|ml|l|L|ms|s|min|h|°C|°F|EUR|USD|GBP"
NUMBER_OR_DATE_LIKE = _create_regex_parser(
    DataType.TEXT,
    rf"-?\d+([.,]\d+)*[ \xa0]?({_UNITS})|-?\d+([.,]\d+)?"
    rf"|(\d\d?[-/.]\d\d?[-/.]\d{{4}}|{_ISO_DATE})([T ]\d.*)?",
    "$cell",
)
"""Matches numbers with units and dates in any order, which no single parser accepts."""


def create_parsers(options: ReadOptions) -> list[ValueParser]:
    """Return every parser that `options` allows, in order of preference."""
    kinds = (DataType.INTEGER, DataType.FLOAT64)
    parsers = [
        INTEGER,
        DIGIT_CODE,
        *(_create_number_parser(kind, None) for kind in kinds),
        FLOAT,
        *(_create_number_parser(kind, decimal) for decimal in ".," for kind in kinds),
    ]
    if options.decimal:
        allowed = (None, ("decimal", options.decimal))
        parsers = [parser for parser in parsers if parser.convention in allowed]
    parsers += [_STRICT_BOOLEAN, *ISO_PARSERS]
    if options.date_format:
        return [*_create_format_parsers(options.date_format), *parsers]
    return parsers + [
        _create_date_parser(kind, *entry) for entry in _DATE_FORMATS for kind in _DATE_TYPES[:2]
    ]


def filter_parsers(parsers: Sequence[ValueParser], expected: Column) -> list[ValueParser]:
    """Return those of `parsers` that produce the type of `expected`, or else a plain cast."""
    if expected.kind is DataType.BOOLEAN:
        return [_LENIENT_BOOLEAN]
    matching = [parser for parser in parsers if is_comparable(parser.kind, expected.kind)]
    if expected.kind.is_number:
        return [PADDED_INTEGER, *matching]
    type_name = cast_to_column_type(exp.Null(), expected).args["to"].sql("duckdb")
    return matching or [ValueParser(expected.kind, f"TRY_CAST($cell AS {type_name})")]


def is_comparable(actual: DataType, expected: DataType) -> bool:
    """Return whether values of type `actual` can be compared with thresholds of type `expected`."""
    if expected.is_number:
        return actual.is_number
    return actual is expected or (actual in _DATE_TYPES and expected in _DATE_TYPES)


def fill_cell_template(template: str, cell: exp.Expr, parser: ValueParser = TEXT) -> exp.Expr:
    """Fill an expression about one text cell.

    Args:
        template: SQL with any of `$cell`, `$value` (the parsed cell), `$trimmed_value` (parsed
            after trimming) and `$is_present` (neither blank nor a missing-value marker).
        cell: The text expression.
        parser: The parser of `$value` and `$trimmed_value`.
    """
    trimmed = exp.Trim(this=cell.copy())
    markers = build_string("|".join(sorted(MISSING_MARKERS)))
    is_present = fill_expression(_IS_PRESENT, text=trimmed, markers=markers)
    values = {"value": parser.build_value(cell), "trimmed_value": parser.build_value(trimmed)}
    return fill_expression(template, 0, cell=cell, is_present=is_present, **values)


def _create_number_parser(kind: DataType, decimal: str | None) -> ValueParser:
    """Parse numbers as a spreadsheet formats them: 1,234.50, $5, (12), 12- or 7%."""
    is_integer = kind is DataType.INTEGER
    grouping = _SPACES + {".": ",", ",": ".", None: ""}[decimal]
    digits = rf"(?:[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+|0|[1-9]\d*)"
    if decimal and not is_integer:
        digits = rf"(?:{digits}(?:[{decimal}]\d+)?|[{decimal}]\d+)"
    exponent, percent = ("", "") if is_integer else (r"(?:[eE][-+]?\d+)?", "%")
    prefix = rf"\(?[{_MINUS}+]?(?:[{_CURRENCY}][{_SPACES}]?[{_MINUS}(]?)?"
    suffix = rf"(?:[{_SPACES}]?[{_CURRENCY}{percent}])?[-)]?"
    arguments = {
        "pattern": build_string(f"^{prefix}({digits}{exponent}){suffix}$"),
        "negative": build_string(rf"^\D*[{_MINUS}(]|-$"),
        "grouping": build_string(grouping),
    }
    template = _FORMATTED_NUMBER.format(type="BIGINT" if is_integer else "DOUBLE")
    return ValueParser(kind, template, arguments, ("decimal", decimal) if decimal else None)


def _create_date_parser(
    kind: DataType, pattern: str, formats: Sequence[str], order: str | None
) -> ValueParser:
    value = "try_strptime($cell, string_split($formats, '|'))"
    if kind is DataType.DATE:
        value = f"CAST({value} AS DATE)"
    else:
        pattern = f"({pattern})( {_TIME}( [AaPp][Mm])?)?"
        formats = [date + time for date in formats for time in _TIME_FORMATS]
    parser = _create_regex_parser(kind, pattern, value)
    return replace(
        parser,
        arguments={**parser.arguments, "formats": build_string("|".join(formats))},
        convention=("date_format", order) if order else None,
        infers_century=True,
    )


def _create_format_parsers(date_format: str) -> list[ValueParser]:
    value, arguments = "try_strptime($cell, $format)", {"format": build_string(date_format)}
    if "%z" in date_format.lower():
        return [ValueParser(DataType.TIMESTAMP_TZ, value, arguments)]
    if any(f"%{code}" in date_format.replace("%-", "%") for code in "HITXc"):
        return [ValueParser(DataType.TIMESTAMP, value, arguments)]
    formats = exp.Array(expressions=[build_string(date_format + time) for time in _TIME_FORMATS])
    return [
        ValueParser(DataType.DATE, f"CAST({value} AS DATE)", arguments),
        ValueParser(DataType.TIMESTAMP, value, {"format": formats}),
    ]
