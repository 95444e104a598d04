"""Encoding a model as JSON, and decoding it from any version of the format."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from sqltree.errors import InputError, LimitError
from sqltree.limits import MAX_MODEL_BYTES
from sqltree.model.file_schema import (
    ModelRecord,
    ModelRecordV1,
    VersionRecord,
    build_model,
    build_record,
    migrate_version_1,
)
from sqltree.model.tree import Model
from sqltree.model.validation import ModelFormatError, validate_model
from sqltree.version import __version__

FORMAT = "sqltree-model"
VERSION = 2

_SIZE_LIMIT_MESSAGE = f"is over {MAX_MODEL_BYTES // 2**20} MiB, which is the limit for a model"


def encode_model(model: Model) -> str:
    """Return the JSON of `model`, with one line per feature and per node, so that diffs are short.

    The model is validated first, so that no file is written that `decode_model` would reject.
    """
    try:
        validate_model(model)
    except ModelFormatError as error:
        raise InputError(f"The model cannot be saved: {error}.") from None
    record = build_record(model, format=FORMAT, version=VERSION, library_version=__version__)
    fields = msgspec.to_builtins(msgspec.structs.replace(record, features=(), trees=()))
    del fields["features"], fields["trees"]
    trees = (_join_lines(map(_encode_value, nodes), "    ") for nodes in record.trees)
    lines = [
        *(f'"{name}": {_encode_value(value)}' for name, value in fields.items()),
        f'"features": {_join_lines(map(_encode_value, record.features), "  ")}',
        f'"trees": {_join_lines(trees, "  ")}',
    ]
    text = _join_lines(lines, "", brackets="{}") + "\n"
    if len(text.encode()) > MAX_MODEL_BYTES:
        raise LimitError(f"This model {_SIZE_LIMIT_MESSAGE}. Fit fewer or smaller trees.")
    return text


def _encode_value(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=lambda scalar: scalar.item()).decode()


def _join_lines(items: Iterable[str], indent: str, brackets: str = "[]") -> str:
    body = ",".join(f"\n{indent}  {item}" for item in items)
    return f"{brackets[0]}{body}\n{indent}{brackets[1]}"


def read_model(file: Path) -> Model:
    """Read and validate the model in `file`."""
    try:
        if not file.is_file():
            raise InputError(f"{file} is not a file.")
        if file.stat().st_size > MAX_MODEL_BYTES:
            raise LimitError(f"{file} {_SIZE_LIMIT_MESSAGE}.")
        # Editors on Windows add a byte order mark.
        return decode_model(file.read_bytes().removeprefix(b"\xef\xbb\xbf"), str(file))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def decode_model(document: str | bytes, name: str) -> Model:
    """Decode and validate the JSON `document`, which error messages call `name`."""
    try:
        model = build_model(_decode_record(document, name))
        validate_model(model)
    except InputError:
        raise
    except (ModelFormatError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{name} is damaged: {error!s:.200}.") from None
    return model


def _decode_record(document: str | bytes, name: str) -> ModelRecord:
    try:
        header = msgspec.json.decode(document, type=VersionRecord)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{name} is not a model file, or is damaged: {error!s:.200}.") from None
    if header.format != FORMAT:
        raise InputError(f"{name} is not a sqltree model file.")
    if header.version > VERSION:
        raise InputError(
            f"{name} has format version {header.version!s:.20}, but sqltree {__version__} reads "
            f"versions up to {VERSION}. Upgrade sqltree."
        )
    if header.version < 1:
        raise ModelFormatError("`version` is absent or below 1")
    if header.version == 1:
        return migrate_version_1(msgspec.json.decode(document, type=ModelRecordV1))
    return msgspec.json.decode(document, type=ModelRecord)
