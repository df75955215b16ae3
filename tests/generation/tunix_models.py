"""Tiny models of Tunix's families, with random weights, and a tokenizer for them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3

VOCABULARY, PAD, BOS, EOS, WINDOW = 32, 0, 1, 2, 8
SIZES = {
    "num_layers": 2,
    "embed_dim": 32,
    "hidden_dim": 64,
    "num_heads": 4,
    "head_dim": 16,
    "num_kv_heads": 2,
}
ROTARY = SIZES | {"vocab_size": VOCABULARY, "rope_theta": 10_000, "norm_eps": 1e-6}
WINDOWED = SIZES | {"num_embed": VOCABULARY, "sliding_window_size": WINDOW}
GEMMA_4 = WINDOWED | {"num_layers": 4, "frac_shared_layers": 0.5, "per_layer_input_dim": 8}
GEMMA_4 |= {"global_key_size": 32}
GEMMA_4 |= {"attention_pattern": (gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL)}
EXPERTS = {"enable_moe": True, "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"expert_dim": 16, "moe_dense_hidden_dim": 48}
FAMILIES = {
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**ROTARY)),
    "qwen3-experts": (qwen3.Qwen3, qwen3.ModelConfig(**ROTARY, num_experts=4, num_experts_per_tok=2)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**ROTARY)),
    "llama3": (llama3.Llama3, llama3.ModelConfig(**ROTARY)),
    "gemma2": (gemma.Gemma, dataclasses.replace(gemma.ModelConfig.gemma2_2b(), **WINDOWED)),
    # Its sixth layer is the first without a window.
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**WINDOWED | {"num_layers": 6}, param_dtype=jnp.float32)),
    "gemma3-wide-window": (
        gemma3.Gemma3,
        gemma3.ModelConfig(**WINDOWED | {"sliding_window_size": 48}, param_dtype=jnp.float32),
    ),
    "gemma4": (gemma4.Gemma4, gemma4.ModelConfig(**GEMMA_4)),
    "gemma4-experts": (gemma4.Gemma4, gemma4.ModelConfig(**GEMMA_4 | EXPERTS)),
}


class Letters:
    """A token for each of a to z. `_` is the pad token, `^` starts a text and `$` ends it."""

    alphabet = "_^$abcdefghijklmnopqrstuvwxyz .,"

    def encode(self, text, **_):
        return [self.alphabet.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(self.alphabet[token] for token in ids)

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


class PlainChat:
    assistant_token = ""

    def parse(self, messages, **_):
        return "".join(np.asarray(message["content"]).item() for message in messages)


def randomised(state, seed=0, scale=0.3):
    """Tunix starts many weights at zero, which would hide the layers that hold them."""
    draw = np.random.default_rng(seed)
    return jax.tree.map(lambda old: jnp.asarray(draw.normal(0, scale, old.shape), old.dtype), state)


def tiny_model(family="qwen3", seed=0, **changes):
    kind, config = FAMILIES[family]
    graph, state = nnx.split(
        nnx.eval_shape(lambda: kind(dataclasses.replace(config, **changes), rngs=nnx.Rngs(0)))
    )
    model = nnx.merge(graph, randomised(state, seed))
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if variable.ndim == 1 and not family.startswith(("gemma2", "gemma3")) and "bias" not in path[-1]:
            variable[...] += 1  # a norm's scale, to which those two add the 1 themselves
    if family.startswith("gemma"):  # whose tied head would otherwise repeat the last token
        model.embedder.input_embedding[...] *= 0.2
    return model


def with_lora(model):
    provider = qwix.LoraProvider(module_path=".*(q_proj|v_proj|up_proj|down_proj)", rank=4, alpha=8.0)
    return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(1))
