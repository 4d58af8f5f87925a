"""What one command leaves in its result.json for the next."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fsptorch.errors import InputError, located
from fsptorch.files import read_text
from fsptorch.model.learned import Learned
from fsptorch.model.prior import Prior

_MISFIT = "The model did not fit the earlier data, so this advice and its ranges are in doubt."


def written_prior(prior: Prior) -> dict[str, Any]:
    """That of a fit, for its result.json."""
    (learned,) = prior.learned
    return {
        "names": prior.names,
        **{key: getattr(learned, key).tolist() for key in ("centre", "covariance", "draws")},
        **{key: sorted(getattr(learned, key)) for key in ("cells", "experiments")},
    }


@contextmanager
def saved_result(folder: Path, command: str) -> Iterator[Any]:
    """A command's result.json. Whatever is amiss while it is taken apart gets one message."""
    with located(str(folder / "result.json")):
        try:
            yield json.loads(read_text(folder / "result.json"))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"this is not a result of `fsptorch {command}`.") from None


def read_fit(folder: Path) -> tuple[Prior, dict[str, Any]]:
    """The posterior that `fsptorch fit` left in a folder, and the whole of its result.json."""
    with saved_result(folder, "fit") as result:
        saved = result["prior"]
        draws, centre, covariance = (
            torch.tensor(saved[key], dtype=torch.float64, device="cpu")
            for key in ("draws", "centre", "covariance")
        )
        done = frozenset((tuple(times), tuple(names)) for times, names in saved["experiments"])
        caveat = "" if result["fits"] else _MISFIT
        learned = Learned(draws, centre, covariance, frozenset(saved["cells"]), done, caveat)
        return Prior({tuple(saved["names"]): learned}), result
