"""What `fsptorch new` does."""

from importlib.resources import files
from pathlib import Path

from fsptorch.errors import InputError, unknown

_COMMANDS = {"design": "design", "search": "design", "fit": "fit", "flow": "design"}


def run_new(folder: Path, kind: str) -> None:
    """Copy a starter study, and the table that it reads. Nothing is overwritten."""
    if kind not in _COMMANDS:
        raise InputError(unknown("kind", kind, _COMMANDS))
    sources = {"study.toml": f"{kind}.toml"} | ({"cells.csv": "cells.csv"} if kind == "fit" else {})
    for name in sources:
        if (folder / name).exists():
            raise InputError(f"{folder / name} is there already. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, source in sources.items():
            (folder / name).write_bytes((files("fsptorch.app") / "starters" / source).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}.") from None
    written = " and ".join(str(folder / name) for name in sources)
    print(f"Wrote {written}. Next: fsptorch {_COMMANDS[kind]} {folder / 'study.toml'}")
