"""References for generated text, from one pass over it with no chunks, no pages and no kept cache."""

import random
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from tiny_checkpoints import CONFIG

from jax_mpk.generation.scheduler import Costs
from jax_mpk.generation.speculation import speculator
from jax_mpk.models import abstract_model, with_random_weights


def small_model(family, dtype="float32", **changes):
    sizes = {key: value for key, value in CONFIG.items() if key != "model_type"}
    sizes |= {"n_layer": 2, "n_embd": 96, "head_dim": 32, "sliding_window": 8, "sliding_window_pattern": 2}
    sizes |= {"hidden_size": 96, "intermediate_size": 64, "num_experts": 16, "moe_intermediate_size": 32}
    return with_random_weights(abstract_model(family, dtype, **sizes | changes))


QWEN_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
QWEN_HEADS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 48}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 32}
MAMBA |= {"n_routed_experts": 16, "moe_shared_expert_intermediate_size": 48}
BORROWERS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
BORROWERS |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 64}
BORROWERS |= {"vocab_size_per_layer_input": 259}
HYBRIDS = {
    "qwen3.5-27b": QWEN_HEADS,
    "qwen3.5-35b-a3b": QWEN_HEADS,
    "nemotron-3-nano": MAMBA | {"hybrid_override_pattern": "*ME", "num_hidden_layers": 3},
    "lfm2-1.2b": {"full_attn_idxs": [0]},
}


@partial(jax.jit, static_argnums=2)
def all_logits(model, tokens, kv_cache_dtype=None):
    cache = model.empty_cache(1, len(tokens), kv_cache_dtype)
    with jax.default_matmul_precision("highest"):
        return model(tokens[None], jnp.zeros(1, jnp.int32), cache)[0][0]


def logits_before(model, prompt, tokens, kv_cache_dtype=None):
    """For each of the tokens, the logits from which it was chosen."""
    text = np.array(prompt + tokens, np.int32)
    logits = np.asarray(all_logits(model, np.pad(text, (0, -len(text) % 256)), kv_cache_dtype))
    return logits[len(prompt) - 1 : len(text) - 1].astype(np.float64)


def assert_greedy(model, prompt, tokens, kv_cache_dtype=None):
    assert tokens and tokens == logits_before(model, prompt, tokens, kv_cache_dtype).argmax(-1).tolist()


def never_in_passes(engine):
    """It leaves every prompt to its mixed steps."""
    engine._core._scheduler._costs = Costs(float, lambda size: 1e9)
    return engine


def with_a_quick_host(engine):
    """On a GPU a tiny model's steps outrun the host, and its chunks are then all long."""
    engine._core._scheduler._costs = engine._core._scheduler._costs._replace(delivery=0)
    return engine


@contextmanager
def compilations():
    """A list that grows whenever XLA compiles."""
    compiled = []

    def listener(event, seconds, **details):
        compiled.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def restless(monkeypatch):
    """Makes batches switch at random. Lists the steps and the tokens of each chunk that speculated."""
    draw, chunks = random.Random(0), []

    class Restless(speculator.SpeculationPolicy):
        def reprice(self, cost):
            pass

        def speculated(self, steps, tokens):
            chunks.append((steps, tokens))
            self.wants_drafts &= draw.random() < 0.6

        def stepped(self, tokens, left, missed):
            self.wants_drafts |= draw.random() < 0.6

    monkeypatch.setattr(speculator, "SpeculationPolicy", Restless)
    return chunks
