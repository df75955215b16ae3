"""ptxas before 13.4 encodes one form of asynchronous copy illegally. The kernel must never ask for it."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.plans import plan_of

from jax_mpk import runtime
from jax_mpk.compiler.pipeline import program_of

pytestmark = pytest.mark.host

# The opcodes of sm_90's LDGSTS, without and with a uniform register in its destination.
PLAIN, WITH_UNIFORM_REGISTER = 0xFAE, 0xDAE


def test_a_tile_of_one_copy_a_thread_has_no_uniform_register_in_its_address():
    x, weight = jnp.zeros((2, 64), jnp.bfloat16), jnp.zeros((256, 64), jnp.int4)
    plan = plan_of(lambda x, w: x @ w.astype(x.dtype).T, x, weight, target=runtime.resolve_target("h100"))
    cubin = runtime.compile_cuda(program_of(plan).source, 90).cubin
    low, high = np.frombuffer(cubin[: len(cubin) // 16 * 16], np.uint64).reshape(-1, 2).T
    copies = set((low[high >> 8 & 0xFF == 0x1D] & 0xFFF).tolist())
    assert PLAIN in copies and WITH_UNIFORM_REGISTER not in copies
