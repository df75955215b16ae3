"""With an fp8 or int8 KV cache, a text is that of one pass over it, however the engine cuts it up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from support.engines import compiled
from support.tiers import slow
from texts import HYBRIDS, assert_greedy, logits_before, small_model

from jax_mpk import Engine, explain
from jax_mpk.bench import Workload
from jax_mpk.generation import Chat, generate
from jax_mpk.generation.kv_cache import sizing
from jax_mpk.models import Span, abstract_model, attend, caches
from jax_mpk.models.layers import prefill_attention
from jax_mpk.models.quantisation import cache_dtypes

PROMPT = np.random.default_rng(0).integers(0, 256, 150).tolist()
SIZES = {"max_batch": 1, "context": 256, "page_size": 8, "prefill_chunk": 32}
GEMMA4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_global_key_value_heads": 1}


@pytest.fixture(scope="module")
def model():
    return small_model("llama-3.2-1b")


def assert_rounded(model, prompt, completion, name):
    """Its logprobs are far nearer to those over such a cache than to those over a plain one."""
    tokens, found = completion.tokens, [each.logprob for each in completion.logprobs]
    assert_greedy(model, prompt, tokens, name)
    rounded, plain = (
        log_softmax(logits_before(model, prompt, tokens, kind), -1)[range(len(tokens)), tokens]
        for kind in (name, None)
    )
    assert np.linalg.norm(found - rounded) < np.linalg.norm(found - plain) / 5


@pytest.mark.parametrize(
    ("family", "changes", "name", "kind"),
    [
        ("llama-3.2-1b", {}, "fp8", "mpk"),
        slow("llama-3.2-1b", {}, "fp8", "xla"),
        slow("llama-3.2-1b", {}, "int8", "mpk"),
        slow("llama-3.2-1b", {"num_attention_heads": 4, "devices": 2}, "fp8", "mpk"),
        slow("gemma-2-2b", {"num_attention_heads": 4, "devices": 2}, "int8", "xla"),
        slow("gemma-2-2b", {}, "fp8", "mpk"),
        slow("gemma-4-31b", GEMMA4, "fp8", "xla"),
        slow("qwen3.5-27b", HYBRIDS["qwen3.5-27b"], "fp8", "xla"),
    ],
)
def test_chunks_and_prefix_caching_keep_the_text(family, changes, name, kind):
    model = small_model(family, **changes)
    engine, prompt = Engine(model, kv_cache_dtype=name, engine=kind, **SIZES), PROMPT
    for _ in range(2):  # the second prompt goes on from tokens that were decoded
        completion = engine.submit(prompt, max_tokens=12, stop_tokens=[], logprobs=0).result()
        assert_rounded(model, prompt, completion, name)
        prompt = [*prompt, *completion.tokens, 1, 2, 3]
    assert completion.statistics.reused_tokens >= 128
    assert bool(engine._core._setup.geometry.window_pages) == family.startswith("gemma")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_draft"), [("fp8", False), ("fp8", True), ("int8", True)])
def test_speculation_keeps_the_text(model, name, has_draft):
    options = {"draft": model, "engine": "xla"} if has_draft else {"speculate": "lookup"}
    completion = generate(model, PROMPT, max_tokens=60, kv_cache_dtype=name, guess_cost=0, **options)
    assert_greedy(model, PROMPT, completion.tokens, name)
    assert completion.statistics.tokens_per_step > (4 if has_draft else 1)


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_cudnn_gets_a_chunks_own_values_as_the_pool_holds_them(name, monkeypatch):
    def gives_its_values(queries, keys, values, **options):
        return keys + 2 * values, jnp.zeros((1, 2, 16))

    monkeypatch.setattr(prefill_attention.cudnn, "dot_product_attention", gives_its_values)
    keys, values = np.random.default_rng(0).normal(0, 300, (2, 1, 16, 2, 8)).astype(jnp.bfloat16)
    pages = jnp.array([[1, 0]])

    @jax.jit
    def given_and_held():
        pool = jax.tree.map(jnp.zeros_like, cache_dtypes.abstract((2, 2, 8, 8), jnp.bfloat16, name))
        chunk = prefill_attention.Chunk(16, jnp.int32([0]), jnp.int32([16]), "none", 128)
        span = Span.packed(jnp.int32([0]), chunk, 16, pages)
        mixed, cache = attend(keys, keys, values, span, (pool, pool), 1.0)
        held = (caches.read(part, pages, jnp.bfloat16).swapaxes(1, 2) for part in cache)
        return mixed, gives_its_values(None, *held)[0].reshape(mixed.shape)

    np.testing.assert_array_equal(*given_and_held())


def test_the_kernel_stores_large_keys_as_448_and_keeps_a_nan():
    new = np.resize([447, 465, -1e4, np.inf, -np.inf, np.nan, 0.3, 1e-3], (1, 1, 1, 32)).astype(jnp.bfloat16)
    empty = np.zeros((1, 1, 4, 32), jnp.float8_e4m3fn)
    stored = compiled(caches.store)(empty, new, np.int32([2]), None)
    expected = [448, 448, -448, 448, -448, np.nan, 0.3125, 2**-9]
    np.testing.assert_array_equal(np.asarray(stored, np.float32)[0, 0, 2], expected * 4)


@pytest.mark.host
@pytest.mark.parametrize("step", [{}, {"batch": 2, "tokens": 4, "page_size": 64}], ids=str)
def test_attention_reads_half_the_bytes_and_takes_no_slow_path(step):
    model, planned, floors = abstract_model("llama-3.2-1b", num_hidden_layers=1, vocab_size=2048), [], []
    for name in (None, "fp8"):
        workload = Workload("llama", model, position=4095, kv_cache_dtype=name, **step)
        report = explain(workload.step(), *workload.abstract_arguments(), target="h100")
        assert (report.kernels, report.slow_paths) == (1, ())
        planned.append(report.bytes_read)
        floors.append(workload.bytes_per_step())
    slot = workload.batch * 2 * 8 * 64  # keys and values, heads, their size
    assert planned[0] - planned[1] == pytest.approx(slot * workload.slots, rel=0.02)
    assert floors[0] - floors[1] == slot * (4095 + workload.tokens)


@pytest.mark.parametrize("has_draft", [False, True])
def test_twice_the_tokens_fit(has_draft, monkeypatch):
    monkeypatch.setattr(sizing, "_affordable_bytes", lambda *_: 1 << 20)
    model = small_model("llama-3.2-1b", "bfloat16", max_position_embeddings=2**16)
    plain, narrow = (
        Engine(model, kv_cache_dtype=name, draft=model if has_draft else None).status().pages
        for name in ("auto", "fp8")
    )
    assert narrow == 2 * plain


def test_a_float32_model_still_multiplies_at_full_precision(model):
    workload = Workload("tiny", model, kv_cache_dtype="fp8")
    text = jax.jit(workload.step()).lower(*workload.abstract_arguments()).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ["e5m2", True, jnp.float8_e4m3fn])
def test_another_dtype_is_refused_with_the_choices(model, name):
    for make in (Engine, Chat, lambda model, **option: generate(model, [1], **option)):
        with pytest.raises(ValueError, match="KV cache dtype must be one of auto, fp8, int8, not"):
            make(model, kv_cache_dtype=name)
