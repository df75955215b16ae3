"""An engine runs where its weights lie, and takes new ones without compiling or copying."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from own_steps import CONTEXT, Stock, assert_own_text, attention, attention_step, transformer_weights
from support.tiers import slow
from texts import assert_greedy, compilations, small_model

from jax_mpk import Engine, StepModel, convert, generate
from jax_mpk.generation.runner.placement import placed

PROMPT = [3, 1, 4, 1, 5, 9]
several_devices = pytest.mark.skipif(jax.local_device_count() < 2, reason="needs two devices")


def engine_for(weights, step=attention_step, **options):
    return Engine(
        StepModel(*attention(weights, step=step), context=CONTEXT),
        **{"engine": "xla", "max_batch": 2} | options,
    )


def answer(engine):
    return engine.submit(PROMPT, max_tokens=8, logprobs=0)


def devices_in_use(engine):
    return {
        device for array in jax.tree.leaves(engine._core._runner.allocate()) for device in array.devices()
    }


def test_running_requests_end_on_the_weights_that_they_began_with():
    old, new = transformer_weights(0), transformer_weights(1)
    engine = engine_for(old)
    answer(engine).result()
    with compilations() as compiled:
        running = answer(engine)
        engine.step()
        engine.update_weights(new)
        later = answer(engine).result()
    assert not compiled and not later.statistics.reused_tokens
    assert all(
        held is given
        for held, given in zip(engine._core._runner.weights[0], jax.tree.leaves(new), strict=True)
    )
    assert_own_text(attention(old), PROMPT, running.result())
    assert_own_text(attention(new), PROMPT, later)


def test_weights_are_cast_and_release_frees_the_rest():
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    engine, new = engine_for(transformer_weights()), transformer_weights(1)
    engine.update_weights(jax.tree.map(lambda array: np.asarray(array.astype(jnp.bfloat16)), new))
    before, completion = live_bytes(), answer(engine).result()
    assert live_bytes() > before
    engine.release()
    assert live_bytes() <= before
    assert_own_text(
        attention(jax.tree.map(lambda w: w.astype(jnp.bfloat16).astype(jnp.float32), new)), PROMPT, completion
    )


def test_shapes_in_place_of_weights_let_go_of_them():
    engine = engine_for(weights := transformer_weights())
    first, shapes, held = (
        answer(engine).result(),
        jax.eval_shape(lambda w: w, weights),
        weakref.ref(weights.pop("q")),
    )
    engine.update_weights(shapes)
    engine.release()
    gc.collect()
    assert held() is None
    with pytest.raises(ValueError, match="update_weights"):
        answer(engine)
    engine.update_weights(transformer_weights())
    assert answer(engine).result() == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: old | {"q": old["q"][1:]}, r"weights/q is \[31, 32\], and not \[32, 32\]"),
        (lambda old: old | {"q": old["q"].astype(jnp.int8)}, "weights/q is int8"),
        (lambda old: old | {"bias": old["q"]}, "has no weights/bias"),
        (lambda old: {"q": old["q"]}, "lack weights/head"),
    ],
)
def test_other_weights_are_refused_and_change_nothing(change, message):
    engine = engine_for(old := transformer_weights())
    with pytest.raises(ValueError, match=message):
        engine.update_weights(change(transformer_weights(1)))
    assert_own_text(attention(old), PROMPT, answer(engine).result())


def test_a_loaded_model_takes_a_part_of_its_state():
    model = small_model("llama-3.2-1b")
    engine = Engine(model, engine="xla", max_batch=1, context=32)
    first, trained = answer(engine).result(), nnx.clone(model)
    part = jax.tree.map(lambda array: -array, nnx.state(model, nnx.PathContains("layers")))
    nnx.update(trained, part)
    with compilations() as compiled:
        engine.update_weights(part)
        second = answer(engine).result()
    assert not compiled and first.tokens != second.tokens
    assert_greedy(model, PROMPT, first.tokens)
    assert_greedy(trained, PROMPT, second.tokens)


@pytest.mark.slow
def test_what_convert_gives_takes_a_state():
    engine = Engine(StepModel(*convert(Stock(nnx.Rngs(0))), context=CONTEXT, chunks=False), engine="xla")
    engine.update_weights(nnx.state(other := Stock(nnx.Rngs(1)), nnx.Param))
    assert_own_text(convert(other), PROMPT, answer(engine).result())


@several_devices
@pytest.mark.parametrize("kind", ["xla", slow("mpk")])
def test_an_engine_runs_on_the_device_that_holds_its_weights(kind):
    device, model = jax.local_devices()[1], small_model("llama-3.2-1b")
    engine = Engine(jax.device_put(model, device), engine=kind, max_batch=2, context=32, page_size=4)
    with engine:
        tokens = [
            engine.submit(PROMPT, max_tokens=5, presence_penalty=1e-9).result().tokens for _ in range(2)
        ]
    assert devices_in_use(engine) == {device} and tokens[0] == tokens[1]
    assert_greedy(model, PROMPT, tokens[0])
    assert generate(model, PROMPT, max_tokens=5, engine="xla", device=device).tokens == tokens[0]


@several_devices
@pytest.mark.parametrize(
    ("axis_type", "spec", "kind"),
    [
        (AxisType.Auto, PartitionSpec("fsdp"), "xla"),
        (AxisType.Explicit, PartitionSpec(), "xla"),
        slow(AxisType.Explicit, PartitionSpec("fsdp"), "mpk"),
        slow(AxisType.Auto, PartitionSpec(), "mpk"),
    ],
)
def test_a_model_that_was_built_under_a_mesh(axis_type, spec, kind):
    mesh = jax.make_mesh((2,), ("fsdp",), (axis_type,), devices=jax.local_devices()[:2])
    constrain = jax.sharding.reshard if axis_type is AxisType.Explicit else jax.lax.with_sharding_constraint

    def there_and_back(x):
        x, _ = jax.lax.scan(
            lambda x, _: (constrain(constrain(x, PartitionSpec(None, "fsdp")), PartitionSpec()), _),
            x,
            length=2,
        )
        return x

    step, device = partial(attention_step, constrain=there_and_back), jax.local_devices()[1]
    old, new = (jax.device_put(transformer_weights(seed), NamedSharding(mesh, spec)) for seed in (0, 1))
    with jax.set_mesh(mesh):
        engine = engine_for(old, step, engine=kind, device=device)
        first = answer(engine).result()
        engine.update_weights(new)
    with compilations() as compiled:
        second = answer(engine).result()
    assert not compiled and devices_in_use(engine) == {device}
    if not spec:
        own = jax.tree.leaves(new)[0].addressable_shards[1].data
        assert engine._core._runner.weights[0][0].unsafe_buffer_pointer() == own.unsafe_buffer_pointer()
    assert_own_text(attention(transformer_weights(0)), PROMPT, first)
    assert_own_text(attention(transformer_weights(1)), PROMPT, second)


@pytest.mark.skipif(jax.local_device_count() < 5, reason="needs five devices")
@pytest.mark.parametrize(
    "spec", [PartitionSpec("a", "b"), PartitionSpec(None, ("b", "a")), PartitionSpec("b"), PartitionSpec()]
)
def test_shards_are_gathered_without_the_host(spec):
    mesh, whole = (
        jax.make_mesh((2, 2), ("a", "b"), devices=jax.local_devices()[:4]),
        np.arange(32).reshape(4, 8),
    )
    weight = jax.device_put(whole, NamedSharding(mesh, spec))
    for device in jax.local_devices()[3:5]:
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            (own,) = placed([weight], device)
        assert own.devices() == {device} and (np.asarray(own) == whole).all()
