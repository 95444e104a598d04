"""Files as sources. Start with `reader.py`, which calls `formats` and then `inference`."""

from sqltree.sources.files.formats import find_files, require_file
from sqltree.sources.files.inference import requires_verbatim_text
from sqltree.sources.files.reader import read

__all__ = ["find_files", "read", "require_file", "requires_verbatim_text"]
