"""An explicit step of order 8, with SciPy's coefficients.

It takes several times fewer slopes than torchdiffeq's, and can give its polynomial.
"""

from functools import cache

import numpy as np
from torch import Tensor

from fsptorch.engine.nonlinear.stages import Stages
from fsptorch.engine.operator import Floats

_STAGES = 12  # The polynomial takes four more.


def explicit(stages: Stages, y: Tensor, u: float, h: float, curves: bool) -> Tensor:
    """The outputs of a `Step`, with errors of orders 5 and 3."""
    nodes, start, slopes = tableau(curves)
    return stages(y, u + h * nodes, start + h * slopes)


@cache
def tableau(curves: bool) -> tuple[Floats, Floats, Floats]:
    """The nodes; and the weights, as `Stages` take them, as a constant part and a part in h."""
    from scipy.integrate import DOP853  # Slow to import, and seldom needed.

    def padded(*rows: Floats) -> Floats:
        return np.array([np.pad(row, (0, 16 - len(row))) for row in rows])

    count, unit, rise = 16 if curves else _STAGES, np.eye(16), padded(DOP853.B)[0]
    stages = padded(*DOP853.A, rise, *DOP853.A_EXTRA)[:count]
    outputs = [rise, DOP853.E5, DOP853.E3 / 10]
    if curves:
        outputs += [0 * rise, rise, unit[0] - rise, 2 * rise - unit[0] - unit[_STAGES], *DOP853.D]
    slopes = np.pad(np.vstack([stages, padded(*outputs)])[:, :count], [(0, 0), (1, 0)])
    start = np.zeros_like(slopes)
    start[[*range(count + 1), *[count + 3] * curves], 0] = 1
    return np.concatenate([DOP853.C, [1], DOP853.C_EXTRA])[:count], start, slopes
