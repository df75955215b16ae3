import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from toy_decoder import WIDTH, assert_close, kernels, normal

from jax_mpk import UnsupportedError, explain, megakernel, profile, runtime

SPECS = (P(None, "model"), P("model", None), P())


def cpu_mesh(*shape, kind=AxisType.Auto):
    names = ("model", "data")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def arguments(mesh=None):
    arrays = (normal(0, WIDTH, 64), normal(1, 64, WIDTH), normal(2, WIDTH))
    return jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in SPECS)) if mesh else arrays


def two_layers(up, down, x, combine=lambda partial: jax.lax.psum(partial, "model")):
    for _ in range(2):
        x = x + combine(jnp.tanh(x @ up) @ down)
    return x


def on_one_device(up, down, x):
    return two_layers(up, down, x, lambda whole: whole)


@pytest.mark.parametrize(("devices", "kind"), [(2, AxisType.Auto), (4, AxisType.Explicit)])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_tensor_parallelism_runs_kernels_between_collectives(devices, kind, check_vma, inside):
    mesh = cpu_mesh(devices, kind=kind)
    sharded = jax.shard_map(mesh=mesh, in_specs=SPECS, out_specs=P(), check_vma=check_vma)
    if inside:
        fast = sharded(megakernel(two_layers, fallback=True))
    else:
        fast = megakernel(sharded(two_layers), fallback=True)
    compiled = jax.jit(fast).lower(*arguments(mesh)).compile()
    assert_close(compiled(*arguments(mesh)), on_one_device(*arguments()))
    assert len(kernels(fast, *arguments(mesh))) == 3
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(("devices", "kind"), [(2, AxisType.Auto), (4, AxisType.Explicit)])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_tensor_parallelism_is_one_call_with_no_collective(devices, kind, check_vma, inside):
    mesh = cpu_mesh(devices, kind=kind)
    sharded = jax.shard_map(mesh=mesh, in_specs=SPECS, out_specs=P(), check_vma=check_vma)
    fast = sharded(megakernel(two_layers)) if inside else megakernel(jax.jit(sharded(two_layers)))
    compiled = jax.jit(fast).lower(*arguments(mesh)).compile()
    assert_close(compiled(*arguments(mesh)), on_one_device(*arguments()))
    assert_close(fast(*arguments(mesh)), on_one_device(*arguments()))
    assert compiled.as_text().count("custom_call_target") == 1
    assert not re.search("all-reduce|all-gather|collective-permute", compiled.as_text())


def test_what_a_shard_map_closes_over_stays_a_constant():
    mesh, gains, bias = cpu_mesh(2), np.arange(WIDTH, dtype=np.float32), normal(3, 64)

    def step(up, down, x):
        sharded = jax.shard_map(
            lambda *args: two_layers(*args[:3]) * gains + jax.lax.psum(args[3], "model"),
            mesh=mesh,
            in_specs=(*SPECS, P("model")),
            out_specs=P(),
        )
        return sharded(up, down, x, bias)

    assert_close(megakernel(step)(*arguments(mesh)), step(*arguments(mesh)))
    assert [len(kernel.in_avals) for kernel in kernels(megakernel(step), *arguments(mesh))] == [4]


def test_work_around_a_shard_map_needs_fallback():
    mesh = cpu_mesh(2)
    sharded = jax.shard_map(two_layers, mesh=mesh, in_specs=SPECS, out_specs=P())
    with pytest.raises(UnsupportedError, match=r"shard_map.*not the whole step.*fallback=True"):
        megakernel(lambda *args: jnp.tanh(sharded(*args)))(*arguments(mesh))


def test_explain_plans_one_rank_of_an_abstract_mesh():
    mesh = jax.sharding.AbstractMesh((4,), ("model",), (AxisType.Auto,))
    sharded = jax.shard_map(two_layers, mesh=mesh, in_specs=SPECS, out_specs=P())
    report = explain(sharded, *jax.eval_shape(arguments), target="h100")
    assert (report.kernels, report.ranks) == (1, 4) and str(report).startswith("Plan for each of 4 h100")
    assert [stage.title for stage in report.stage_list if stage.kind == "exchange"] == [
        f"exchange 4x{WIDTH}"
    ] * 2
    assert "from each rank" in report.show("ir") and "trade(" in report.show("source")


def test_profile_refuses_several_devices():
    mesh = cpu_mesh(2)
    with pytest.raises(UnsupportedError, match="profile runs a step on one device"):
        profile(jax.shard_map(two_layers, mesh=mesh, in_specs=SPECS, out_specs=P()), *arguments(mesh))


def test_an_exported_step_exchanges_too():
    mesh = cpu_mesh(2)
    fast = jax.jit(jax.shard_map(megakernel(two_layers), mesh=mesh, in_specs=SPECS, out_specs=P()))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(runtime.CALL_NAME)]
    exported = jax.export.export(fast, platforms=["cpu"], disabled_checks=allowed)(*arguments(mesh))
    assert_close(jax.jit(exported.call)(*arguments(mesh)), on_one_device(*arguments()))


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn])
def test_results_keep_their_varying_axes_under_shard_map(transform):
    mesh = cpu_mesh(2)
    up, _, x = arguments(mesh)
    fn = megakernel(lambda up, x: (x @ up, x * 2))
    fast = jax.shard_map(fn, mesh=mesh, in_specs=(SPECS[0], P()), out_specs=(P("model"), P()))
    assert_close(transform(fast)(up, x), (x @ up, x * 2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn])
def test_several_devices_outside_shard_map_are_refused(kind, transform):
    up, _, x = arguments(cpu_mesh(2, kind=kind))
    with pytest.raises(UnsupportedError, match=r"spans 2.*shard_map"):
        transform(megakernel(lambda up, x: x @ up))(up, x)


def test_a_shard_map_over_some_axes_only_is_refused():
    mesh = cpu_mesh(2, 2)
    up, _, x = arguments(mesh)
    fn = megakernel(lambda up, x: x @ up)
    fast = jax.shard_map(fn, mesh=mesh, in_specs=(SPECS[0], P()), out_specs=P("model"), axis_names={"model"})
    with pytest.raises(UnsupportedError, match="all the axes"):
        jax.jit(fast)(up, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device_is_one_kernel(kind):
    mesh = cpu_mesh(1, kind=kind)
    fast = megakernel(jax.shard_map(two_layers, mesh=mesh, in_specs=SPECS, out_specs=P()))
    assert_close(jax.jit(fast)(*arguments(mesh)), on_one_device(*arguments()))
    assert len(kernels(fast, *arguments(mesh))) == 1
