"""What the collectives must give, computed with NumPy alone."""

import functools

import ml_dtypes
import numpy as np

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]

_UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
OPERATORS = list(_UFUNCS)


def operators_of(dtype):
    if dtype in COMPLEX:
        return ["sum", "avg", "prod"]
    if dtype in FLOATS:
        return ["sum", "avg", "prod", "min", "max"]
    return [op for op in OPERATORS if op != "avg"]


def inputs(size, shape, dtype=np.float32, seed=0):
    """One array for each rank. Floats are small whole numbers, exact in any order of reduction."""
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(seed)
    full = (size, *np.atleast_1d(shape).astype(int))
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, full, dtype, endpoint=True)
    elif dtype.kind == "b":
        values = rng.integers(0, 2, full).astype(bool)
    else:
        values = rng.integers(-3, 4, full, np.int8).astype(dtype)
        if dtype in COMPLEX:
            values += 1j * rng.integers(-3, 4, full, np.int8)
    return [values[rank, ...] for rank in range(size)]


def reduced(arrays, op="sum"):
    """Combines in rank order. 16-bit floats accumulate in float32."""
    dtype = arrays[0].dtype
    wide = np.float32 if dtype in HALVES else dtype
    total = np.array(functools.reduce(_UFUNCS[op], [np.asarray(each, wide) for each in arrays]))
    if op == "avg":
        components = total.reshape(-1).view(total.real.dtype)
        components /= len(arrays)
    return total.astype(dtype)


def assert_same(actual, expected):
    assert type(actual) is np.ndarray
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():  # Zeros may differ in sign, and NaNs in payload.
        wide = np.float32 if actual.dtype in HALVES else actual.dtype
        np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))
