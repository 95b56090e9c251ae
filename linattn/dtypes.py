"""The element types that kernels can address."""

from __future__ import annotations

import ml_dtypes
import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT32 = np.dtype(np.int32)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
BOOL = np.dtype(np.bool_)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
INTEGERS = (INT32, INT8, UINT8, BOOL)

# The TYPE_* numbers of kernels/include/buffers.h. Zero marks an optional buffer that is absent.
CODES: dict[np.dtype, int] = {
    FLOAT32: 1,
    INT32: 2,
    FLOAT16: 3,
    BFLOAT16: 4,
    INT8: 5,
    UINT8: 6,
    BOOL: 6,
    FP8: 7,
}

# Largest relative error against the float64 reference, by the type of the first input.
TOLERANCES: dict[np.dtype, float] = {FLOAT32: 2e-5, FLOAT16: 3e-3, BFLOAT16: 1e-2}

# Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 2**16
