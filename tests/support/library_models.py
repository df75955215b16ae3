"""Decode steps as other libraries and their users write them.

Each function takes a batch size and a type, and returns `check_decoding`'s arguments after the engine.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from support.decoding import STEPS, tokens_at

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, MLP_WIDTH, VOCABULARY, SLOTS, START = (
    2,
    96,
    6,
    2,
    16,
    160,
    280,
    44,
    21,
)


def _weights(shapes, dtype):
    generator = np.random.default_rng(0)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        is_gain = ("norm" in name or "ln_" in name) and "bias" not in name
        return jnp.asarray(generator.normal(is_gain, 0.1, leaf.shape).astype(dtype))

    return jax.tree.map_with_path(draw, shapes)


def _cache(shapes):
    """Random in every slot, with each counter at START."""
    generator = np.random.default_rng(1)

    def draw(leaf):
        values = np.full(leaf.shape, START) if leaf.dtype.kind == "i" else generator.normal(size=leaf.shape)
        return values.astype(leaf.dtype)

    return jax.tree.map(draw, shapes)


def _dtype_of(weights):
    return jax.tree.leaves(weights)[0].dtype


def _columns(batch):
    return [tokens_at(n, batch, VOCABULARY)[:, None] for n in range(STEPS)]


class _StockBlock(nnx.Module):
    def __init__(self, batch, rngs, **types):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs, **types)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, 2 * WIDTH, decode=True, keep_rngs=False, rngs=rngs, **types
        )
        self.attention.init_cache((batch, SLOTS, WIDTH), types["dtype"])
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs, **types)
        self.widen = nnx.Linear(WIDTH, MLP_WIDTH, rngs=rngs, **types)
        self.narrow = nnx.Linear(MLP_WIDTH, WIDTH, rngs=rngs, **types)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x))
        return x + self.narrow(nnx.gelu(self.widen(self.mlp_norm(x)), approximate=False))


class _StockModel(nnx.Module):
    def __init__(self, batch, dtype):
        rngs, types = nnx.Rngs(0), {"dtype": dtype, "param_dtype": dtype}
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs, **types)
        self.stack = nnx.vmap(lambda seed: _StockBlock(batch, nnx.Rngs(jax.random.key(seed)), **types))(
            jnp.arange(LAYERS)
        )
        self.final_norm = nnx.RMSNorm(WIDTH, rngs=rngs, **types)

    def __call__(self, tokens):
        through = nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.tokens.attend(self.final_norm(through(self.stack, self.tokens(tokens))))


def stock_nnx(batch, dtype):
    """Flax's own attention and its counters, under nnx.scan, with the exact GELU."""

    def split(dtype):
        return nnx.split(nnx.eval_shape(lambda: _StockModel(batch, dtype)), nnx.Param, nnx.Cache)

    def bind(weights):
        structure = split(_dtype_of(weights))[0]

        def step(weights, cache, tokens):
            model = nnx.merge(structure, weights, cache, copy=True)
            return model(tokens), nnx.state(model, nnx.Cache)

        return step, weights

    _, weights, cache = split(dtype)
    return bind, _weights(weights, dtype), _cache(cache), _columns(batch)


def plain_jax(batch, dtype):
    """Closed-over weights, a complex table, one stacked cache, and jax.nn.dot_product_attention.

    Each row has its own position. Keys are written by a scatter, and values by a select.
    """
    exponents = np.arange(SLOTS)[:, None] / 1e4 ** np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    turns = jnp.asarray(np.exp(1j * exponents), jnp.complex64)

    def normed(x, gain):
        wide = x.astype(jnp.float32)
        return gain * (wide * (jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) ** -0.5).astype(x.dtype)

    def rotated(x, positions):
        even, odd = jnp.unstack(x.astype(jnp.float32).reshape(batch, -1, HEAD_SIZE // 2, 2), axis=-1)
        turned = turns[positions, None] * jax.lax.complex(even, odd)
        return jnp.stack([turned.real, turned.imag], 3).reshape(x.shape).astype(x.dtype)

    def bind(weights):
        table = jnp.asarray(weights["table"])

        def step(_, cache, inputs):
            (keys, values), (tokens, positions) = cache, inputs
            x, is_new = table[tokens], jnp.arange(SLOTS)[:, None, None] == positions[:, None, None, None]
            for n, layer in enumerate(weights["layers"]):
                heads = jnp.inner(normed(x, layer["norm_a"]), layer["qkv"]).reshape(batch, -1, HEAD_SIZE)
                q, k, v = heads[:, :HEADS], heads[:, HEADS:-KV_HEADS], heads[:, -KV_HEADS:]
                keys = keys.at[n, jnp.arange(batch), positions].set(rotated(k, positions))
                values = values.at[n].set(jnp.where(is_new, v[:, None], values[n]))
                q = rotated(q, positions)[:, None]
                mixed = jax.nn.dot_product_attention(
                    q, keys[n], values[n], key_value_seq_lengths=positions + 1
                )
                x += jnp.inner(mixed.reshape(batch, -1), layer["out"])
                both = jnp.inner(normed(x, layer["norm_b"]), layer["gate_up"])
                x += jnp.inner(jax.nn.silu(both[:, :MLP_WIDTH]) * both[:, MLP_WIDTH:], layer["down"])
            return jnp.inner(normed(x, weights["norm"]), table), (keys, values)

        return step, None

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    layer = {"qkv": array((HEADS + 2 * KV_HEADS) * HEAD_SIZE, WIDTH), "out": array(WIDTH, HEADS * HEAD_SIZE)}
    layer |= {"gate_up": array(2 * MLP_WIDTH, WIDTH), "down": array(WIDTH, MLP_WIDTH)}
    layer |= {"norm_a": array(WIDTH), "norm_b": array(WIDTH)}
    shapes = {"table": array(VOCABULARY, WIDTH), "norm": array(WIDTH), "layers": [layer] * LAYERS}
    starts = START - 5 * np.arange(batch, dtype=np.int32)
    inputs = [(tokens[:, 0], starts + n) for n, tokens in enumerate(_columns(batch))]
    return (
        bind,
        _weights(shapes, dtype),
        _cache((array(LAYERS, batch, SLOTS, KV_HEADS, HEAD_SIZE),) * 2),
        inputs,
    )


def flax_transformers():
    module = pytest.importorskip("transformers")
    if not module.__version__.startswith("4."):
        pytest.skip("transformers has Flax models only before version 5")
    return module


def _causal_lm(model_class, config, batch, dtype):
    def build(dtype):
        return model_class(config, dtype=jnp.dtype(dtype).type, _do_init=False)

    def bind(weights):
        model = build(_dtype_of(weights))

        def step(weights, cache, inputs):
            # The model writes into the dictionaries that it is given.
            output = model(**inputs, params=weights, past_key_values=jax.tree.map(jnp.asarray, cache))
            return output.logits, output.past_key_values

        return step, weights

    padding = (np.arange(SLOTS) >= 2 * np.arange(batch)[:, None]).astype(np.int32)
    inputs = [
        {"input_ids": tokens, "attention_mask": padding, "position_ids": np.full_like(tokens, START + n)}
        for n, tokens in enumerate(_columns(batch))
    ]
    model = build(dtype)
    cache = jax.eval_shape(lambda: model.init_cache(batch, SLOTS))
    return bind, _weights(model.params_shape_tree, dtype), _cache(cache), inputs


def transformers_gpt2(batch, dtype):
    library = flax_transformers()
    config = library.GPT2Config(
        VOCABULARY, n_positions=64, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, n_inner=MLP_WIDTH
    )
    return _causal_lm(library.FlaxGPT2LMHeadModel, config, batch, dtype)


def transformers_llama(batch, dtype):
    library = flax_transformers()
    config = library.LlamaConfig(
        VOCABULARY, WIDTH, MLP_WIDTH, LAYERS, HEADS, KV_HEADS, max_position_embeddings=64
    )
    return _causal_lm(library.FlaxLlamaForCausalLM, config, batch, dtype)
