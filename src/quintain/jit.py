"""numba's `njit`, loaded without SciPy.

Where SciPy is installed, numba imports it to check its version and to look for BLAS. No kernel here uses BLAS, and the
import would cost every command and worker 0.2 s. A user's own kernels still find SciPy when they need it.
"""

import sys
from typing import Any

import numpy as np

_is_hidden = sys.modules.setdefault("scipy", None) is None  # type: ignore[arg-type]
try:
    import numba.np.arraymath  # noqa: F401
    from numba import njit as njit
finally:
    if _is_hidden:
        del sys.modules["scipy"]

# Casts within kernels. An unsigned index spares numba the check for a negative one.
uint: Any = np.uint64
sint: Any = np.int64
