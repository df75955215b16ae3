"""Every primitive through the default back end, many to a kernel, on edge values and out-of-range indices."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from support import array_cases, scalar_cases
from support.case import Case
from support.engines import compiled


@pytest.mark.parametrize("case", scalar_cases.CASES, ids=str)
def test_scalar_operations(case):
    case.check(compiled)


@pytest.mark.parametrize("case", array_cases.CASES, ids=str)
def test_array_operations(case):
    case.check(compiled)


@pytest.mark.parametrize(("dtype", "wide"), [(jnp.int4, jnp.int8), (jnp.uint4, jnp.uint8)])
def test_four_bit_arguments_and_constants(dtype, wide):
    def nibbles(*shape):
        return (np.arange(math.prod(shape)) * 7 % 16 + jnp.iinfo(dtype).min).reshape(shape).astype(dtype)

    def widen(even, odd, rows):
        moved = even.T[1:], odd[rows], jnp.asarray(nibbles(3, 3))[rows], jnp.asarray(nibbles(41, 50))[rows]
        return even.astype(wide), odd.astype("float32"), [x.astype("int32") for x in moved]

    Case("four bits", widen, (nibbles(4, 6), nibbles(3, 5), np.int32([2, 0]))).check(compiled)
