"""Write a run's files so that a failure leaves the earlier ones as they were."""

import hashlib
import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fsptorch import __version__
from fsptorch.app.report import Passage, Pictures, render
from fsptorch.app.study import Study
from fsptorch.errors import InputError

FORMAT = 1
_LIBRARIES = "torch", "numba", "numpy", "scipy", "torchdiffeq"
_INPUTS = {"fit": "a fit", "simulate": "simulated cells"}  # Results that studies may read.


@dataclass(frozen=True)
class Answer:
    """What a command found.

    Attributes:
        command: Its name.
        device: Where it worked.
        content: Its part of result.json.
        passages: For the terminal and the report; the first is the headline.
        pictures: For the report.
        files: Any others, by name.
    """

    command: str
    device: torch.device
    content: Mapping[str, Any]
    passages: list[Passage]
    pictures: list[Pictures]
    files: Mapping[str, str | bytes] = field(default_factory=dict)


def check(folder: Path, command: str, *names: str, design: Path | None = None) -> None:
    """Find out before the work, and without making the folder, whether it can take those files."""
    with _writing(folder):
        TemporaryDirectory(dir=next(p for p in (folder, *folder.parents) if p.exists())).cleanup()
    if design and design.resolve() in (folder.resolve(), (folder / "result.json").resolve()):
        raise InputError(f"{folder} holds the design that this reads. Give another --out.")
    earlier, untouched = _earlier(folder)
    if earlier in _INPUTS and earlier != command:
        raise InputError(
            f"{folder} holds {_INPUTS[earlier]}, which this would replace. Give another --out."
        )
    for name in names:
        if (folder / name).exists() and not untouched.get(name):
            raise InputError(
                f"{folder / name} would be replaced, but it is not as an earlier run left it. "
                "Move it, or give another --out."
            )


def publish(study: Study, answer: Answer, folder: Path) -> None:
    """Save the answer in place of any earlier one, and print it."""
    stale = {name: same for name, same in _earlier(folder)[1].items() if name not in answer.files}
    try:
        files = {"result.json": _as_json(study, answer), **answer.files}
        save(folder, files | {"report.html": render(study, answer.passages, answer.pictures)})
    finally:  # The answer is worth having even if it cannot be saved.
        print(*answer.passages, sep="\n\n")
    print(f"\nWrote {', '.join(str(folder / name) for name in files)} and {folder / 'report.html'}")
    for name, untouched in stale.items():
        if untouched:
            with _writing(folder):
                (folder / name).unlink(missing_ok=True)
        else:
            print(f"{folder / name} is of an earlier run. It was edited since, so it stays.")


def _earlier(folder: Path) -> tuple[str, dict[str, bool]]:
    """The command whose result is there, and whether each of its files is as it was written."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        result = json.loads((folder / "result.json").read_bytes())
        own = [path for path in folder.iterdir() if path.name in result.get("files", ())]
        same = {path.name: _digest(path.read_bytes()) == result["files"][path.name] for path in own}
        return str(result["command"]), same
    return "", {}


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(_as_bytes(content)).hexdigest()


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _as_json(study: Study, answer: Answer) -> str:
    """Strict JSON: a number that is not finite is the text "Infinity", "-Infinity" or "NaN"."""
    content = {
        "format": FORMAT,
        "command": answer.command,
        "versions": {
            "fsptorch": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "device": answer.device.type,
        "seed": study.file.seed,
        "study": study.file.model_dump(exclude_none=True, mode="json"),
        "files": {name: _digest(content) for name, content in answer.files.items()},
        **answer.content,
    }
    strict = json.loads(json.dumps(content), parse_constant=str)
    return json.dumps(strict, indent=1, ensure_ascii=False) + "\n"


def save(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write all the files in full, and only then put them in place."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            for name, content in files.items():
                with Path(staging, name).open("wb") as file:
                    file.write(_as_bytes(content))
                    file.flush()
                    os.fsync(file.fileno())
            for name in files:
                Path(staging, name).replace(folder / name)


def discard(folder: Path, pattern: str) -> None:
    """Delete checkpoints that have served."""
    for checkpoint in folder.glob(pattern):
        checkpoint.unlink(missing_ok=True)


def as_text(label: str) -> str:
    """A user's label for a CSV cell, which a spreadsheet must not take for a formula."""
    return "'" * label.startswith(("=", "+", "-", "@", "\t", "\r")) + label


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write in {folder}: {error.strerror}. Give another --out."
        ) from None
