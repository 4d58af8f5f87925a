"""Write a run's files so that a failure leaves the earlier ones as they were."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fsptorch.errors import InputError


def check(folder: Path) -> None:
    """Find out before the work, and without making the folder, whether it can be written."""
    with _writing(folder):
        TemporaryDirectory(dir=next(p for p in (folder, *folder.parents) if p.exists())).cleanup()


def save(folder: Path, files: Mapping[str, str]) -> None:
    """Write all the files in full, and only then put them in place."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            for name, text in files.items():
                with Path(staging, name).open("w", encoding="utf-8") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
            for name in files:
                Path(staging, name).replace(folder / name)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write in {folder}: {error.strerror}. Give another --out."
        ) from None
