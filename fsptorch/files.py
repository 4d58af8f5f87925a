"""Users' files."""

from pathlib import Path

import charset_normalizer

from fsptorch.errors import InputError, LimitError

MAX_BYTES = 1000 * 2**20


def read_text(path: Path) -> str:
    """A text file's content, whatever its encoding."""
    text = charset_normalizer.from_bytes(read_bytes(path)).best()
    if text is None:
        raise InputError(
            "this is not a text file. Save a table as CSV, and anything else as plain text."
        )
    return str(text)


def read_bytes(path: Path) -> bytes:
    """A file's content."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LimitError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"the file {path.name} cannot be read: {error.strerror}.") from None
