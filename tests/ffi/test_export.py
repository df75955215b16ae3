"""An exported step holds its binary, and is a stored format."""

import platform
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from stored_steps import CONTRACTS, OFFSET, export, holding_source, path_of, stored, with_attributes
from tiny_step import ARENA_BYTES, IN_A_GRAPH, X, jitted, program

import jax_mpk
from jax_mpk import runtime
from jax_mpk.runtime.custom_call import Step, attributes

# Whether the compiler may use instructions that the oldest CPUs of the architecture lack.
DEFINE_WIDE = """
#if defined(__AVX__) || defined(__ARM_FEATURE_ATOMICS)
#define WIDE 1
#else
#define WIDE 0
#endif
"""


def on_the_cpu(function):
    runtime.register_handlers()
    return jax.block_until_ready(function(jax.device_put(X, jax.devices("cpu")[0])))


def test_an_export_for_the_cpu_uses_only_what_every_cpu_has():
    step = jitted(source=DEFINE_WIDE + program("WIDE").source)
    np.testing.assert_array_equal(on_the_cpu(export(step, "cpu").call)[0], X)
    np.testing.assert_array_equal(on_the_cpu(step)[0], X + 1)


def test_an_export_for_another_architecture_is_refused_by_name():
    foreign = with_attributes(attributes(Step.of(program()), b"code", "s390x"), "cpu")
    with pytest.raises(
        JaxRuntimeError, match=f"compiled for s390x, but this machine is {platform.machine()}"
    ):
        on_the_cpu(foreign.call)


def test_an_export_that_holds_source_is_refused():
    with pytest.raises(JaxRuntimeError, match=r"compiled by another version of jax_mpk.*export it again"):
        on_the_cpu(holding_source("cpu").call)


def test_an_export_for_a_later_contract_is_refused():
    later = attributes(Step.of(program()), b"code") | {"contract": np.int32(CONTRACTS[-1] + 1)}
    with pytest.raises(JaxRuntimeError, match=f"another version.*contract {CONTRACTS[-1] + 1}.*Upgrade"):
        on_the_cpu(with_attributes(later, "cpu").call)


def test_an_export_for_two_platforms_holds_a_binary_for_each():
    step = jax.jit(jax_mpk.megakernel(jnp.negative, target="h100"))
    exported = export(step, "cpu", "cuda")
    assert sorted(re.findall(r'machine = "(\w*)"', exported.mlir_module())) == ["", platform.machine()]
    assert exported.mlir_module().count('binary = "\\7FELF') == 2
    np.testing.assert_array_equal(on_the_cpu(exported.call), -X)


def test_the_attributes_change_only_with_the_contract():
    def call_in(exported):
        (call,) = re.findall(rf"custom_call @{runtime.CALL_NAME}\(.*", exported.mlir_module())
        return re.sub(r'(binary|key) = "[^"]+"|%\w+| loc\(.*', r"\1", call)

    today = export(jitted(OFFSET, target=runtime.resolve_target("h100")), "cuda")
    assert call_in(today) == call_in(stored(CONTRACTS[-1]))


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_stored_step_is_kept_for_each_contract_and_names_no_file(contract):
    assert f"contract = {contract} : i32" in stored(contract).mlir_module()
    assert b".py" not in path_of(contract).read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_stored_step_runs_and_compiles_nothing(contract):
    if runtime.local_target().arch != 90:
        pytest.skip("the step was exported for sm_90")
    before = runtime.compilation_count()
    jax_mpk.register_handlers()
    with runtime.options(timeout_ms=7000, chaos_seed=5):
        y, seen = jax.block_until_ready(stored(contract).call(X))
    np.testing.assert_array_equal(y, X + OFFSET)
    assert seen.tolist() == [7000, 5, ARENA_BYTES] and runtime.compilation_count() == before
    with pytest.raises(JaxRuntimeError, match=r"stage 1 \(second .stage.\) on worker 3"):
        jax_mpk.check(stored(contract).call(X - 1))
    captured = jax.jit(stored(contract).call, compiler_options=IN_A_GRAPH)
    with pytest.raises(JaxRuntimeError, match="earlier call"):
        for x in (X, X, X - 1, X):
            jax.block_until_ready(captured(x))
