"""ln and exp of ordinary numbers, to rounding. The library's are calls, which do not vectorise."""

import math

import numba
import numpy as np

_LN2 = 0.6931471803691238, 1.9082149292705877e-10  # A multiple of the first part is exact.
_ROOT_HALF = 0x3FE6A09E667F3BCD
_ATANH = tuple(1 / n for n in range(21, 0, -2))
_EXP = tuple(1 / math.factorial(n) for n in range(13, -1, -1))


@numba.njit(inline="always")
def logarithm(x: float) -> float:
    """For x from 1e-300 to 1e300."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF) >> 52
    near_one = np.int64(bits - (power << 52)).view(np.float64)
    s, series = (near_one - 1) / (near_one + 1), 0.0
    for coefficient in _ATANH:
        series = series * (s * s) + coefficient
    return power * _LN2[0] + (2 * s * series + power * _LN2[1])


@numba.njit(inline="always")
def exponential(x: float) -> float:
    """For x from −700 to 700."""
    power = np.rint(x * (1 / math.log(2)))
    rest, series = x - power * _LN2[0] - power * _LN2[1], 0.0
    for coefficient in _EXP:
        series = series * rest + coefficient
    return series * np.int64((np.int64(power) + 1023) << 52).view(np.float64)
