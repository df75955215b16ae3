"""The decodings of quantised weights, which only a GPU runs, compile for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.plans import plan_of
from support.tiers import slow
from test_cuda_builds import assert_builds_and_fits, program_for

from jax_mpk import runtime
from jax_mpk.compiler.pipeline import program_of

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("card", "rows", "dtype"),
    [("h100", 1, "bfloat16"), slow("a100", 32, "float16"), slow("b200", 2, "bfloat16")],
)
def test_words_with_a_table_and_zero_points_build(card, rows, dtype):
    def project(x, words, zeros, scales):
        nibbles = (words[:, None] >> 4 * jnp.arange(8)[:, None] & 15).reshape(len(scales), 128, -1)
        levels = jnp.asarray(np.arange(16) ** 2, dtype)[nibbles]
        return x @ ((levels - zeros[:, None]) * scales[:, None]).reshape(x.shape[1], -1)

    shapes = [((rows, 2048), dtype), ((256, 4096), "int32"), *[((16, 4096), dtype)] * 2]
    arguments = (jax.ShapeDtypeStruct(*each) for each in shapes)
    program = program_of(plan_of(project, *arguments, target=runtime.resolve_target(card)))
    assert "Coding::kTable" in program.source and "Zeros::kBeforeScale" in program.source
    assert_builds_and_fits(program, card)


@pytest.mark.slow
def test_many_rows_with_zero_points_fit_the_registers():
    assert_builds_and_fits(
        program_for("a100", "qwen3-8b", 32, quantize="awq", tuning={"compiled_units": 1}), "a100"
    )
