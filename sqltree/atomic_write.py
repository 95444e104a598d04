"""Atomic file writes, private directories, and the signal handling that ensures their cleanup."""

import os
import re
import secrets
import shutil
import signal
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from sqltree.errors import InputError

type PathName = str | os.PathLike[str]

_TERMINATION_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
_SNIFFED_BYTES = 2**20
# DuckDB's magic bytes are followed by a version number, whose zeros distinguish it from text.
_DATABASE_HEADER = re.compile(rb"SQLite format 3\0|.{8}DUCK.{0,3}\0", re.DOTALL)
_MODEL_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{.*?"format"\s*:\s*"sqltree-model"', re.DOTALL)
_HTML_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html)", re.IGNORECASE)


class FileKind(StrEnum):
    """The content of a file. A file is replaced only by one of the same kind."""

    DATABASE = "a database"
    MODEL = "a model file"
    HTML = "an HTML file"
    OTHER = "a data file"


def check_output_path(
    path: PathName, *, replace: bool = False, kind: FileKind | None = None
) -> Path:
    """Return `path`, or raise `InputError` if it cannot be written. Call it before long work.

    Args:
        path: The output file.
        replace: Whether an existing file may be replaced.
        kind: The kind of file that will be written, if it is known yet.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"The output must be a file path, not {path!r}.")
    file = Path(os.path.expanduser(path))  # noqa: PTH111 - `Path` raises for an unknown user.
    with _translate_os_errors(file):
        if file.is_file() and file.stat().st_size:
            existing = _detect_file_kind(file)
            if existing is FileKind.DATABASE:
                raise InputError(f"{file} is a database and is never replaced. Name another file.")
            if kind and kind is not existing:
                raise InputError(
                    f"{file} is not {kind}, so {kind} cannot replace it. Name another file."
                )
        if os.path.lexists(file) and not replace:
            raise build_exists_error(str(file))
        if file.exists() and not file.is_file():
            raise InputError(f"Cannot write {file}: it is a directory or a device.")
        if not file.parent.is_dir():
            raise InputError(f"Cannot write {file}: its directory does not exist.")
    return file


def check_not_input(path: PathName, inputs: Iterable[PathName], description: str) -> None:
    """Raise `InputError` if an output is one of the input files, through any path or link.

    Args:
        path: The output file.
        inputs: The files being read.
        description: What the inputs hold, for the message.
    """
    file = Path(path).expanduser()
    for input_path in inputs:
        with suppress(OSError):
            if file.samefile(Path(input_path).expanduser()):
                raise InputError(f"{file} holds {description}. Name another file.")


def build_exists_error(name: str) -> InputError:
    """Return the error for an output that exists while `replace` is false.

    Args:
        name: The output's display name.
    """
    return InputError(f"{name} exists already. To overwrite it, pass replace=True (--replace).")


@contextmanager
def write_atomically(path: PathName, *, replace: bool = False) -> Iterator[Path]:
    """Yield a private temporary file, which is renamed to `path` if the block succeeds.

    Args:
        path: The output file.
        replace: Whether an existing file of the same `FileKind` may be replaced.
    """
    file = Path(os.path.realpath(check_output_path(path, replace=replace)))
    partial = _generate_partial_path(file)
    with exit_on_termination(), _translate_os_errors(file):
        try:
            partial.touch(0o600, exist_ok=False)
            yield partial
            with partial.open("rb+") as stream:
                os.fsync(stream.fileno())
            check_output_path(file, replace=replace, kind=_detect_file_kind(partial))
            _set_final_permissions(partial, file)
            if replace:
                partial.replace(file)
            else:
                _rename_exclusively(partial, file)
        finally:
            with defer_interrupts():
                partial.unlink(missing_ok=True)


def write_text(path: PathName, text: str, *, replace: bool = False) -> None:
    """Write a UTF-8 file atomically.

    Args:
        path: The output file.
        text: The content.
        replace: Whether an existing file of the same `FileKind` may be replaced.
    """
    with write_atomically(path, replace=replace) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def _generate_partial_path(file: Path) -> Path:
    return file.with_name(f".sqltree_{secrets.token_hex(4)}{file.suffix}")


def _detect_file_kind(file: Path) -> FileKind:
    with file.open("rb") as stream:
        head = stream.read(_SNIFFED_BYTES)
    if _DATABASE_HEADER.match(head):
        return FileKind.DATABASE
    if _MODEL_HEADER.match(head):
        return FileKind.MODEL
    if _HTML_HEADER.match(head) or file.suffix.lower() in (".html", ".htm"):
        return FileKind.HTML
    return FileKind.OTHER


def _set_final_permissions(partial: Path, file: Path) -> None:
    """Copy the mode and group of `file`, or of a new file in its directory."""
    with defer_interrupts(), ExitStack() as cleanup:
        if not file.exists():
            # The umask cannot be read without changing it for every thread.
            file = _generate_partial_path(file)
            file.touch(exist_ok=False)
            cleanup.callback(file.unlink)
        status = file.stat()
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != partial.stat().st_gid:
        try:
            os.chown(partial, -1, status.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    # Some file systems have no modes.
    with suppress(PermissionError):
        partial.chmod(mode)


def _rename_exclusively(partial: Path, file: Path) -> None:
    try:
        # Unlike a rename, a link fails if another process has created the file since the check.
        os.link(partial, file)
    except OSError:
        if os.path.lexists(file):
            raise build_exists_error(str(file)) from None
        partial.rename(file)  # The file system has no hard links.


@contextmanager
def _translate_os_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror or error}.") from error


class PrivateDirectory:
    """A directory with mode 700, removed when it is no longer referenced or at exit.

    Args:
        parent: The directory in which to create it.
    """

    def __init__(self, parent: Path) -> None:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="sqltree-", dir=parent))
        except OSError as error:
            raise InputError(
                f"Cannot write temporary files in {parent}: {error.strerror}. "
                "Give another `temp_directory`."
            ) from error
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


_private_directories = weakref.WeakValueDictionary[Path, PrivateDirectory]()
_private_directories_lock = threading.Lock()


def get_private_directory(parent: str | Path | None) -> PrivateDirectory:
    """Return the directory for spills and working copies of files.

    It is shared within the process, because DuckDB opens a file twice only with equal settings.

    Args:
        parent: The directory that contains it. None is the system's temporary directory.
    """
    key = Path(parent or tempfile.gettempdir()).expanduser().absolute()
    with _private_directories_lock:
        directory = _private_directories.get(key) or PrivateDirectory(key)
        _private_directories[key] = directory
    return directory


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Postpone the Python handlers of SIGINT, SIGTERM and SIGHUP to the end of the block."""
    received: list[int] = []
    numbers = [signal.SIGINT, *_TERMINATION_SIGNALS]
    handled = [number for number in numbers if callable(signal.getsignal(number))]
    try:
        with _override_handlers(handled, lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that cleanup runs. Custom handlers are kept."""
    received: list[int] = []

    def raise_exit(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    unhandled = [each for each in _TERMINATION_SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
    try:
        with _override_handlers(unhandled, raise_exit):
            yield
    finally:
        # DuckDB replaces an exception from a signal handler with its own.
        if received:
            raise SystemExit(128 + received[0])


@contextmanager
def _override_handlers(
    numbers: Iterable[signal.Signals], handler: Callable[[int, Any], None]
) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
