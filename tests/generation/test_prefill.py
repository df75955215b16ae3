"""A prompt read in chunks into scattered pages, against one pass with a plain softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from texts import assert_greedy, small_model

from jax_mpk import Engine
from jax_mpk.generation.kv_cache.geometry import Geometry
from jax_mpk.generation.kv_cache.sizing import MOST_TEMPORARY_BYTES
from jax_mpk.generation.runner import prefill
from jax_mpk.generation.runner.adapter import adapter_of
from jax_mpk.models import Span, abstract_model, attend
from jax_mpk.models.experts import Experts
from jax_mpk.models.layers import prefill_attention
from jax_mpk.models.memory import size_in_bytes

PAGE, HEADS, KV_HEADS, SIZE = 16, 4, 2, 64
SINKS = np.float32([-2, 3, 6, 8])
slow = pytest.mark.slow


def plain_attention(queries, keys, values, window, cap, sinks=None):
    queries, keys, values = (np.asarray(array, np.float64) for array in (queries, keys, values))
    keys, values = (array.repeat(HEADS // KV_HEADS, 1).swapaxes(0, 1) for array in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * SIZE**-0.5
    age = np.arange(len(queries))[:, None] - np.arange(len(queries))
    scores = np.where(
        (age >= 0) & (age < (window or np.inf)), np.tanh(scores / cap) * cap if cap else scores, -np.inf
    )
    totals = np.exp(scores).sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (np.exp(scores) / totals @ values).swapaxes(0, 1).reshape(len(queries), -1)


@pytest.mark.parametrize(
    ("dtype", "held", "tolerance"),
    [
        ("float32", "float32", 2e-5),
        ("bfloat16", "bfloat16", 3e-2),
        pytest.param("bfloat16", "float8_e4m3fn", 3e-2, marks=slow),
    ],
)
@pytest.mark.parametrize(
    ("window", "cap", "sinks"), [(None, None, None), (37, None, None), (300, 2.0, None), (None, None, SINKS)]
)
def test_chunks_attend_as_a_whole_prompt_does(dtype, held, tolerance, window, cap, sinks, monkeypatch):
    monkeypatch.setattr(prefill_attention, "FUSED_BLOCK", 256)  # so that a GPU meets every kind of history
    rng, counts, width = np.random.default_rng(0), [100, 128, 1, 128, 128, 77], 40
    arrays = [2 * rng.standard_normal((sum(counts), heads, SIZE)) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    arrays = [
        (array / scale).astype(jnp.dtype(dtype)) for array, scale in zip(arrays, (1, 2, 2), strict=True)
    ]
    pages = rng.permutation(50)[:width].astype(np.int32)

    def read(history, cache, start, count, *chunk):
        pieces = prefill_attention.Chunk(
            128, jnp.int32([0]), count[None], history, prefill.widest_fused_head()
        )
        span = Span.packed(start[None], pieces, width * PAGE, jnp.asarray(pages[None]))._replace(
            window=window
        )
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            return attend(*chunk, span, cache, SIZE**-0.5, cap, sinks)

    read, stale = jax.jit(read, static_argnums=0), jnp.full((50, KV_HEADS, PAGE, SIZE), 9, held)
    cache, start, results = (stale, stale), 0, []
    for count in counts:
        chunk = [np.resize(array[start : start + count], (1, 128, *array.shape[1:])) for array in arrays]
        mixed, cache = read(
            prefill_attention.history_before(start), cache, np.int32(start), np.int32(count), *chunk
        )
        results.append(np.asarray(mixed, np.float64)[0, :count])
        assert np.isfinite(np.asarray(mixed, np.float64)).all()
        start += count
    arrays[1:] = [array.astype(jnp.dtype(held)) for array in arrays[1:]]
    np.testing.assert_allclose(
        np.concatenate(results), plain_attention(*arrays, window, cap, sinks), atol=tolerance
    )
    assert int((cache[0] != 9).sum()) == arrays[1].size, "the padding was stored"


def like_cudnn(queries, keys, values, *, scale, mask, mask_type, sliding_window_length=None, **lengths):
    keys, values = (array.astype(jnp.float32).repeat(HEADS // KV_HEADS, 2) for array in (keys, values))
    rows, slots = jnp.arange(queries.shape[1])[:, None], jnp.arange(keys.shape[1])
    scores = jnp.einsum("bthd,bshd->bhts", queries, keys) * scale
    scores += 0 if mask is None else jnp.where(mask, 0, -(2.0**41))
    visible = slots <= rows if mask_type.name == "CAUSAL" else slots < lengths["kv_seqlen"]
    scores = jnp.where(visible & (rows - slots < (sliding_window_length or np.inf)), scores, -jnp.inf)
    mixed = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), values)
    return mixed.astype(queries.dtype), jax.nn.logsumexp(scores, -1)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("window", "starts"), [(None, [0, 0, 0]), (9, [0, 0, 0]), (None, [40, 0, 35])])
def test_packed_prompts_attend_each_to_its_own_text(is_fused, window, starts, monkeypatch):
    if is_fused and not prefill.widest_fused_head():
        monkeypatch.setattr(prefill_attention.cudnn, "dot_product_attention", like_cudnn)
    rng, counts, offsets = np.random.default_rng(0), [30, 1, 70], [0, 32, 33]
    texts = [rng.standard_normal((3, 128, heads, SIZE)) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    texts, pages = [text.astype(jnp.bfloat16) for text in texts], rng.permutation(32).reshape(4, 8)
    if starts[2]:  # the third shares two pages with the first
        pages[2, :2] = pages[0, :2]
        for text in texts:
            text[2, : 2 * PAGE] = text[0, : 2 * PAGE]
    cache = np.full((2, 32, KV_HEADS, PAGE, SIZE), 9, jnp.bfloat16)
    packed = [np.zeros((1, 128, *text.shape[2:]), text.dtype) for text in texts]
    for piece, (start, count, offset) in enumerate(zip(starts, counts, offsets, strict=True)):
        for slot in range(start):
            cache[:, pages[piece, slot // PAGE], :, slot % PAGE] = [text[piece, slot] for text in texts[1:]]
        for row, text in zip(packed, texts, strict=True):
            row[0, offset : offset + count] = text[piece, start : start + count]

    @jax.jit
    def mixed(packed, cache):
        pieces = jnp.int32([*offsets, 128]), jnp.int32([*counts, 0])
        chunk = prefill_attention.Chunk(
            128, *pieces, prefill_attention.history_before(max(starts)), 128 * is_fused
        )
        span = Span.packed(jnp.int32([*starts, 0]), chunk, 8 * PAGE, jnp.int32(pages))
        return attend(*packed, span._replace(window=window), cache, SIZE**-0.5)[0][0]

    found = np.asarray(mixed(packed, tuple(cache)), np.float64)
    assert np.isfinite(found).all()
    for piece, (start, count, offset) in enumerate(zip(starts, counts, offsets, strict=True)):
        expected = plain_attention(*(text[piece, : start + count] for text in texts), window, None)
        np.testing.assert_allclose(found[offset : offset + count], expected[start:], atol=3e-2)


@pytest.mark.parametrize("quantize", [None, "int4", pytest.param("int8", marks=slow)])
@pytest.mark.parametrize("tokens", [17, 300])
def test_tokens_sorted_by_expert_meet_the_experts_that_they_chose(quantize, tokens, monkeypatch):
    experts = small_model("qwen3-30b-a3b", quantize=quantize).layers[0].mlp.experts
    monkeypatch.setattr("jax_mpk.models.experts._GATHERED_BYTES", size_in_bytes(experts) // 3)
    rng = np.random.default_rng(tokens)
    x = rng.standard_normal((tokens, 96), np.float32)
    even, crowded = rng.random((tokens, 16)).argsort()[:, :3], np.tile([15, 0, 7], (tokens, 1))
    with jax.default_matmul_precision("highest"):
        for chosen in (even, crowded):
            expected = jax.jit(Experts.__call__)(experts, x, chosen)
            np.testing.assert_allclose(jax.jit(Experts.by_expert)(experts, x, chosen), expected, atol=1e-5)


def test_gradients_pass_through_tokens_sorted_by_expert():
    experts = small_model("qwen3-30b-a3b").layers[0].mlp.experts
    x, chosen = np.random.default_rng(0).standard_normal((100, 96), np.float32), np.tile([15, 0, 7], (100, 1))
    with jax.default_matmul_precision("highest"):
        found, expected = (
            jax.jit(jax.grad(lambda *both, run=run: (run(*both, chosen) ** 2).mean(), (0, 1)))(experts, x)
            for run in (Experts.by_expert, Experts.__call__)
        )
    for own, reference in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.abs(reference).max() > 0
        np.testing.assert_allclose(own, reference, atol=1e-4 * np.abs(reference).max())


@pytest.mark.parametrize(
    "family",
    ["gemma-2-2b", *(pytest.param(name, marks=slow) for name in ("gpt2", "gemma-3-1b", "mixtral-8x7b"))],
)
def test_a_prompt_of_many_chunks(family):
    model = small_model(family, max_position_embeddings=512, sliding_window=70)
    prompt = np.random.default_rng(0).integers(0, 256, 430).tolist()
    engine = Engine(model, max_batch=1, context=512, prefill_chunk=128, engine="xla")
    assert_greedy(model, prompt, engine.submit(prompt, max_tokens=8).result().tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama-3.2-1b", "gemma-3-1b", "qwen3-30b-a3b"])
def test_bfloat16_logprobs_follow_float32_over_a_long_prompt(family):
    narrow = small_model(family, "bfloat16", max_position_embeddings=2**14, sliding_window=512)
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), narrow)
    prompt = np.random.default_rng(0).integers(0, 256, 11_000).tolist()
    expected, found = (
        dict(
            Engine(model, max_batch=1, engine="xla")
            .submit(prompt, max_tokens=1, logprobs=20)
            .result()
            .logprobs[0]
            .top
        )
        for model in (wide, narrow)
    )
    shared = expected.keys() & found.keys()
    assert len(shared) >= 17 and max(abs(expected[token] - found[token]) for token in shared) < 0.06


@pytest.mark.parametrize(
    ("layers", "compiled", "calls"), [([0] * 35 + [1], 6, 8), ([0, 0, 0, 1] * 8, 8, 4), ([*range(20)], 20, 2)]
)
def test_a_deep_model_compiles_few_layers_and_makes_few_calls(layers, compiled, calls):
    size = prefill.group_size(layers)
    groups = [tuple(layers[at : at + size]) for at in range(0, len(layers), size)]
    assert sum(map(len, {*groups})) + len(groups) <= compiled + calls


def layer_memory(family, dtype, size, capacity):
    model = abstract_model(family, dtype, num_hidden_layers=2)
    adapter, pages = adapter_of(*jax.tree.flatten(model)), capacity // 64
    pool, shape = adapter.pool(pages, 64), prefill.Pass(size, 1, "one block")
    programs = prefill.Prefill(adapter, pool, Geometry(pages, 64, pages, 1))
    programs.compile(shape)
    layer = programs.compiled[shape][1]
    return layer.memory_analysis(), size_in_bytes(pool[0])


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gemma-2-2b", "float32"), ("llama-3.2-1b", "bfloat16"), ("qwen3-30b-a3b", "bfloat16")],
)
def test_temporaries_do_not_grow_with_the_cache_which_is_written_in_place(family, dtype):
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        dtype = "float32"  # XLA widens a whole bfloat16 array there, to move any of it
    (small, _), (large, pool_bytes) = (
        layer_memory(family, dtype, 512, capacity) for capacity in (2**14, 2**18)
    )
    assert large.alias_size_in_bytes >= pool_bytes
    assert large.temp_size_in_bytes < small.temp_size_in_bytes + 1e6


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama-3.2-1b", "gemma-2-2b", "qwen3-30b-a3b"])
def test_peak_device_memory(run_python, family):
    beyond = run_python(f"""
        import jax
        from jax_mpk.generation import generate
        from jax_mpk.models import abstract_model, with_random_weights
        from jax_mpk.models.memory import size_in_bytes

        model = with_random_weights(abstract_model("{family}", num_hidden_layers=4))
        generate(model, [7] * 8000, max_tokens=100)
        held = size_in_bytes((model, model.cache_shapes(1, 8192)))
        print(jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] - held)
    """)
    assert float(beyond) < 1.2 * MOST_TEMPORARY_BYTES
