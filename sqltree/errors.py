"""Exception and warning classes. Every message is one line, with credentials masked."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
lazy import difflib

_URL_USER = r"(?:\b[a-z][\w+]+(?::[/\\]+|//)|\bpostgres(?:ql)?:)[^\s:/\\]*:"
_SECRET = re.compile(
    "|".join(
        (
            # `Path` collapses "//", and an unencoded password can contain "@", "/" or a space.
            rf"(?P<url>{_URL_USER})(?![/\\]+\w+:)(?:.*(?=@)|(?!\d+\b|[/\\])[^\s'\"]+)",
            r"(?P<user>\b\w[\w.-]+:)(?![/\\])[^\s:]+(?=@[\w.-]+)",
            r"(?P<keyword>(?:password|passwd|pwd|token|secret(?:_access_key)?)\s*=\s*)"
            r"(?:'(?:\\.|[^'\\])*'|\"[^\"]*\"|[^\s&]+)",
        )
    ),
    re.IGNORECASE | re.DOTALL,
)
_LINE_BREAK = re.compile(r"[ \t]*[\r\n]\s*")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def mask_secrets(text: str) -> str:
    """Replace each password in a URL or a connection string with `***`.

    Args:
        text: Any text that may quote a database address.
    """
    return _SECRET.sub(lambda match: f"{match[match.lastgroup or 0]}***", text)


def escape_control_characters(text: str) -> str:
    r"""Replace each character that a terminal would interpret with its escape, such as `\x1b`.

    Args:
        text: One line of output. Line breaks and tabs are escaped too.
    """
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_message(text: str) -> str:
    """Return `text` as one line, with secrets masked and control characters escaped.

    Args:
        text: The message of an error or a warning.
    """
    return escape_control_characters(_LINE_BREAK.sub(" ", mask_secrets(text).strip()))


class SqlTreeError(Exception):
    """The base class of every error that sqltree raises.

    Args:
        message: The cause. It is stored as one line, with passwords masked.
    """

    _contains_secret = False

    def __init__(self, message: str) -> None:
        super().__init__(format_message(message))
        self._contains_secret = mask_secrets(message) != message

    def __getattribute__(self, name: str) -> Any:
        # A traceback prints chained exceptions, whose messages are not masked.
        if name in ("__cause__", "__context__") and self._contains_secret:
            return None
        return super().__getattribute__(name)


class InputError(SqlTreeError, ValueError):
    """The data, a name or a parameter is invalid."""


class NotFoundError(InputError):
    """A named column, table, class or model does not exist."""


class LimitError(InputError):
    """The input exceeds a documented limit."""


class NotFittedError(InputError, AttributeError):
    """An estimator was used before `fit`."""


class DatabaseError(SqlTreeError):
    """The database could not be opened, or a statement failed."""


class MalformedDataError(DatabaseError):
    """The database could not parse its input, such as a row of a CSV file."""


class SqlTreeWarning(UserWarning):
    """The category of every warning that sqltree issues.

    Args:
        message: The text. It is stored as one line, with passwords masked.
    """

    def __init__(self, message: str) -> None:
        super().__init__(format_message(message))


def emit_warning(message: str) -> None:
    """Issue a `SqlTreeWarning`, attributed to the first caller outside this package.

    Args:
        message: The text of the warning.
    """
    warnings.warn(SqlTreeWarning(message), skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


def build_not_found_error(kind: str, name: str, known: Iterable[str], where: str) -> NotFoundError:
    """Return the error for an unknown name, with the closest known name as a suggestion.

    Args:
        kind: The kind of object, such as "column".
        name: The name that was requested.
        known: The names that exist.
        where: The display name of the table or database that was searched.
    """
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    closest = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.3)
    hint = f" Did you mean {by_lowercase[closest[0]]!r}?" if closest else ""
    return NotFoundError(f"There is no {kind} {name!r} in {where}.{hint}")
