"""The ways in which functions are compiled."""

import numba

compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
# Passing an array to a helper counts its references, which can cost more than the helper's work.
# A function without those counts cannot allocate.
uncounted = numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)
# With each product and sum as one operation, where the processor has that.
fused = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
