"""A request runs the model as `model(...)` would at the time of `submit`."""

import gc
import weakref
from copy import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.tiers import slow
from texts import assert_greedy, compilations, never_in_passes, small_model
from tiny_checkpoints import write_checkpoint

from jax_mpk import Engine
from jax_mpk.generation import Chat, generate
from jax_mpk.models import LayerKind, attend, load, with_random_weights
from jax_mpk.models.families.llama import Llama

PROMPT = list(range(40, 60))
SIZES = {"max_batch": 1, "context": 64, "page_size": 8, "engine": "xla"}
SHARDED = {"devices": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def tiny(**changes):
    return small_model("llama-3.2-1b", **{"num_hidden_layers": 1} | changes)


def submit(engine, max_tokens=8):
    return engine.submit(PROMPT, max_tokens=max_tokens, stop_tokens=())


def checked_answer(engine):
    completion = submit(engine).result()
    assert_greedy(engine.model, PROMPT, completion.tokens)
    return completion


def other_state(model):
    return nnx.state(with_random_weights(nnx.clone(model), 1))


def update(model):
    nnx.update(model, other_state(model))


def donate(model):
    old = jax.tree.leaves(model)
    train = jax.jit(lambda state, new: jax.tree.map(jnp.maximum, state, new), donate_argnums=0)
    nnx.update(model, train(nnx.state(model), other_state(model)))
    assert any(weight.is_deleted() for weight in old)


def update_from_the_host(model):
    nnx.update(model, jax.tree.map(np.array, other_state(model)))


def set_one_weight(model):
    model.norm.scale[...] *= -1


def replace_a_layer(model):
    model.layers[0] = with_random_weights(nnx.clone(model), 1).layers[0]


def change_a_setting(model):
    model.norm.offset = -3.0


def add_an_adapter(model):
    mlp, drawn = model.layers[0].mlp, nnx.initializers.normal(1)
    mlp.down_proj = nnx.LoRA(64, 2, 96, base_module=mlp.down_proj, b_initializer=drawn, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("change", "form"),
    [
        *((change, {}) for change in (update, donate, update_from_the_host, set_one_weight, replace_a_layer)),
        (add_an_adapter, {}),
        slow(change_a_setting, {}),
        *(
            slow(change, form)
            for change in (update, donate, update_from_the_host)
            for form in (SHARDED, {"quantize": "int8"}, SHARDED | {"quantize": "int4"})
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_request_runs_the_changed_model_and_reuses_no_earlier_prefix(change, form):
    engine = Engine(model := tiny(**form), **SIZES)
    before = checked_answer(engine)
    change(model)
    after = checked_answer(engine)
    assert after.tokens != before.tokens and after.statistics.reused_tokens == 0
    assert checked_answer(engine).statistics.reused_tokens == len(PROMPT) - 1


def test_new_weights_compile_nothing_and_the_same_ones_keep_the_prefix_cache():
    engine = Engine(model := tiny(), **SIZES)
    checked_answer(engine)
    nnx.update(model, nnx.state(model))
    model.layers[0] = nnx.clone(model.layers[0])
    assert checked_answer(engine).statistics.reused_tokens
    update(model)
    with compilations() as compiled:
        submit(engine).result()
    assert not compiled


def test_numpy_weights_that_are_written_in_place():
    update_from_the_host(model := tiny())
    engine, original = Engine(model, **SIZES), jax.tree.map(np.array, model)
    before = submit(engine)
    model.norm.scale.get_value()[:] *= -1
    assert checked_answer(engine).tokens != before.result().tokens
    assert_greedy(original, PROMPT, before.result().tokens)
    assert checked_answer(engine).statistics.reused_tokens


def test_requests_in_flight_keep_their_weights():
    engine, original = Engine(model := tiny(), **SIZES), tiny()
    running, waiting = submit(engine, 30), submit(engine)
    while not running.tokens:
        engine.step()
    update(model)
    later, cancelled = submit(engine), submit(engine)
    cancelled.cancel()
    assert cancelled.result().finish == "cancelled" and not running.is_done
    assert_greedy(model, PROMPT, later.result().tokens)
    for request in (running, waiting):
        assert_greedy(original, PROMPT, request.result().tokens)


@pytest.mark.parametrize("steps", [0, 4])
def test_requests_whose_weights_are_donated_fail_by_name_and_later_ones_run(steps):
    engine = Engine(model := tiny(), **SIZES)
    earlier = [submit(engine, 30), submit(engine)]
    for _ in range(steps):
        engine.step()
    donate(model)
    checked_answer(engine)
    for request in earlier:
        with pytest.raises(RuntimeError, match="donated or deleted"):
            request.result()


def test_a_model_that_no_longer_suits_the_engine_fails_only_its_own_requests():
    engine = Engine(model := tiny(), **SIZES)
    earlier, config = submit(engine), model.config
    model.config = replace(config, context=32)
    with pytest.raises(ValueError, match="beyond the model's own, 32"):
        submit(engine).result()
    model.config = config
    assert checked_answer(engine).tokens == earlier.result().tokens


def test_a_release_lets_go_of_old_weights():
    engine = Engine(model := tiny(), **SIZES)
    submit(engine).result()
    old = weakref.ref(model.norm.scale.get_value())
    update(model)
    engine.release()
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("form", [{}, slow(SHARDED)], ids=str)
def test_a_draft_model_is_followed_too(form):
    model, draft = tiny(**form), tiny(**form)
    engine = Engine(model, draft=draft, guess_cost=0, **SIZES)
    before = submit(engine, 30).result()
    donate(draft)
    after = submit(engine, 30).result()
    assert after.tokens == before.tokens
    assert after.statistics.tokens_per_step < before.statistics.tokens_per_step


def test_a_chat_follows_its_model(tmp_path):
    chat = Chat(model := load(write_checkpoint(tmp_path)), max_tokens=5, engine="xla", capacity=256)
    chat.send("a")
    donate(model)
    reply = chat.send("b")
    assert_greedy(model, model.tokenizer.encode_chat(chat.messages[:-1]), reply.tokens)
    assert reply.statistics.reused_tokens == 0


class Steered(Llama):
    def __call__(self, tokens, positions, cache, pages=None):
        logits, cache = super().__call__((tokens + 1) % 256, positions, cache, pages)
        return -logits, cache


@pytest.mark.parametrize(
    ("form", "options"),
    [({}, {"speculate": "lookup", "guess_cost": 0}), slow({}, {}), slow(SHARDED, {})],
    ids=str,
)
def test_an_override_of_call_runs_once(form, options):
    model, plain = tiny(**form), tiny(**form)
    model.__class__ = Steered
    tokens = checked_answer(Engine(model, **SIZES, **options)).tokens
    logits, _ = plain(np.array([PROMPT]) + 1, np.zeros(1, np.int32), plain.empty_cache(1, 32))
    assert tokens[0] == logits[0, -1].argmin()


@pytest.mark.parametrize(
    "call",
    [
        lambda self, tokens, positions, cache: Llama.__call__(self, tokens, positions + 1, cache),
        lambda self, tokens, positions, cache: (jnp.zeros((*tokens.shape, self.vocabulary)), cache),
        lambda self, *inputs: Llama.__call__(self, *inputs) and Llama.__call__(self, *inputs),
        jax.jit(Llama.__call__),
    ],
    ids=["other positions", "never", "twice", "under jit"],
)
def test_an_override_that_cannot_be_followed_is_refused(call):
    model = tiny()
    model.__class__ = type("Odd", (Llama,), {"__call__": call})
    with pytest.raises(TypeError, match=r"Odd\.__call__ must call the method that it overrides once"):
        submit(Engine(model, **SIZES)).result()


def with_lora(model, *inputs, **options):
    qwix = pytest.importorskip("qwix", reason="it needs the `reference` extra")
    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8.0)
    model = qwix.apply_lora_to_model(model, provider, *inputs, rngs=nnx.Rngs(1), **options)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(
        model, jax.tree.map(lambda w: jax.random.normal(jax.random.key(w.size), w.shape) / 3, adapters)
    )
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-3.2-1b", {"engine": "xla"}),
        slow("llama-3.2-1b", {}),
        slow("gemma-3-1b", {"engine": "xla", "speculate": "lookup", "guess_cost": 0}),
        slow("lfm2-1.2b", {"engine": "xla"}),
    ],
    ids=str,
)
def test_a_qwix_adapter_is_applied(family, options):
    base = small_model(family, full_attn_idxs=[0])
    model = with_lora(base, np.array([PROMPT]), np.zeros(1, np.int32), base.empty_cache(1, 32))
    tokens = generate(model, PROMPT, max_tokens=8, stop_tokens=(), **options).tokens
    assert_greedy(model, PROMPT, tokens)
    with pytest.raises(AssertionError):
        assert_greedy(base, PROMPT, tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
def test_a_qwix_adapter_is_applied_to_a_prompt_that_rides_in_steps():
    base = small_model("llama-3.2-1b")
    model = with_lora(base, np.array([PROMPT]), np.zeros(1, np.int32), base.empty_cache(1, 32))
    engine = never_in_passes(Engine(model, max_batch=1, context=64, step_tokens=8, engine="xla"))
    assert_greedy(model, PROMPT, engine.submit(PROMPT, max_tokens=8).result().tokens)


class Holder:
    pass


@jax.tree_util.register_pytree_node_class
class Own:
    """Its weight lies in an object that is no pytree. Each token is followed by the table's highest entry."""

    vocabulary, context = 64, 64

    def __init__(self, table):
        self.holder = Holder()
        self.holder.table = table

    def tree_flatten(self):
        return [self.holder.table], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

    def empty_cache(self, pages, page_size):
        return [(jnp.zeros((pages, 1, page_size, 8)),) * 2]

    def forward(self, tokens, span, cache):
        x = jnp.ones((*tokens.shape, 1, 8))
        return self.holder.table[tokens], [attend(x, x, x, span.seen_by(LayerKind()), cache[0], 1.0)[1]]


@jax.tree_util.register_pytree_node_class
class Reversed(Own):
    def __call__(self, tokens, span, cache):
        logits, cache = self.forward(tokens, span, cache)
        return logits[..., ::-1], cache


def test_a_model_of_your_own_is_followed_and_called():
    engine = Engine(model := Reversed(jnp.eye(64)), **SIZES)
    assert submit(engine, 2).result().tokens == [4, 59]
    model.holder.table = jnp.eye(64)[::-1]
    assert submit(engine, 2).result().tokens == [59, 59]


@pytest.mark.parametrize(("name", "held"), [("fp8", "float8_e4m3fn"), ("int8", "int8")])
def test_a_model_of_your_own_gets_a_cache_of_bytes(name, held):
    engine = Engine(Own(jnp.eye(64)), kv_cache_dtype=name, **SIZES)
    assert submit(engine, 2).result().tokens == [59, 59]
    assert jax.tree.leaves(engine._core._runner.allocate())[0].dtype == held


def test_a_model_whose_leaves_are_new_each_time_generates():
    fresh = type("Fresh", (Own,), {"tree_flatten": lambda self: ([copy(self.holder.table)], None)})
    model = jax.tree_util.register_pytree_node_class(fresh)(jnp.eye(64))
    assert generate(model, [5], max_tokens=2, engine="xla").tokens == [5, 5]


def test_a_model_of_your_own_with_an_intercepted_call_of_other_arguments_is_refused():
    trained = type("Trained", (Own,), {"__call__": lambda self, tokens: self.holder.table[tokens]})
    intercepted = type("Intercepted", (trained,), {"__call__": jax.named_call(trained.__call__)})
    plain, adapted = (
        jax.tree_util.register_pytree_node_class(c)(jnp.eye(64)) for c in (trained, intercepted)
    )
    assert submit(Engine(plain, **SIZES), 2).result().tokens == [59, 59]
    with pytest.raises(TypeError, match=r'methods=\["forward"\]'):
        submit(Engine(adapted, **SIZES)).result()
