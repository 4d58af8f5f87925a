"""Users' files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsptorch.errors import InputError, LimitError

MAX_BYTES = 1000 * 2**20


def read_text(path: Path) -> str:
    """A text file's content: by its byte order mark, as UTF-8, or as Excel saves it in the West."""
    from bs4.dammit import UnicodeDammit  # Solving and fitting do without it.

    text = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "cp1252"])
    if text.unicode_markup and text.contains_replacement_characters:
        raise InputError(
            "this is not a text file. Save a table as CSV, and the rest as plain text, in UTF-8."
        )
    return text.unicode_markup or ""


def read_bytes(path: Path) -> bytes:
    """A file's content."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LimitError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"the file {path.name} cannot be read: {error.strerror}.") from None


@contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes that path once it is whole. A failure leaves what was there."""
    draft = Path(f"{Path(path)}.writing")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
