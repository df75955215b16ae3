"""Trains a tiny model of your own by GRPO. The engine samples with the model's own code and weights."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_mpk

VOCABULARY, WIDTH, STOP = 12, 32, 0
PROMPT_TOKENS, NEW_TOKENS, SAMPLES, STEPS = 2, 4, 8, 100
CONTEXT = PROMPT_TOKENS + NEW_TOKENS
PROMPTS = np.array([[11, 1], [11, 3], [11, 5], [11, 7]])
Weights = dict[str, Array]
optimizer = optax.adam(5e-3)


def initial_weights() -> Weights:
    shapes = dict.fromkeys(["query", "key", "value", "up", "down"], (WIDTH, WIDTH))
    shapes |= {"token": (VOCABULARY, WIDTH), "position": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    draw = np.random.default_rng(0)
    return {name: jnp.float32(draw.normal(0, WIDTH**-0.5, shape)) for name, shape in shapes.items()}


def empty_cache(rows: int) -> Array:
    return jnp.zeros((2, rows, CONTEXT, WIDTH))


def forward(weights: Weights, cache: Array, tokens: Array, positions: Array) -> tuple[Array, Array]:
    """One layer of a transformer. It is the training pass, and the engine's step too."""
    x = weights["token"][tokens] + weights["position"][positions]
    new = jnp.stack([x @ weights["key"], x @ weights["value"]])
    keys, values = cache = jax.lax.dynamic_update_slice_in_dim(cache, new, positions[0, 0], axis=2)
    scores = x @ weights["query"] @ keys.mT * WIDTH**-0.5
    x += jax.nn.softmax(jnp.where(jnp.arange(CONTEXT) <= positions[..., None], scores, -1e30)) @ values
    x += jax.nn.gelu(x @ weights["up"]) @ weights["down"]
    return x @ weights["head"], cache


def rewards_of(prompts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """For counting on from the prompt's last token, three times, and then stopping."""
    return (tokens == np.pad(prompts[:, -1:] + [1, 2, 3], [(0, 0), (0, 1)], constant_values=STOP)).mean(1)


def logprobs_of(weights: Weights, prompts: Array, tokens: Array) -> Array:
    text = jnp.concatenate([prompts, tokens], axis=1)
    logits, _ = forward(weights, empty_cache(len(text)), text, jnp.arange(CONTEXT)[None])
    return -optax.softmax_cross_entropy_with_integer_labels(logits[:, PROMPT_TOKENS - 1 : -1], tokens)


@jax.jit(donate_argnums=(0, 1))
def train(weights: Weights, state: Any, batch: dict[str, Array]) -> tuple[Weights, Any, Array]:
    """Also gives the furthest that a sampled logprob lies from this pass's."""
    groups = batch["rewards"].reshape(-1, SAMPLES)
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
    advantages = advantages.reshape(-1, 1)

    def loss(weights: Weights) -> tuple[Array, Array]:
        change = (logprobs_of(weights, batch["prompts"], batch["tokens"]) - batch["logprobs"]) * batch["mask"]
        ratio = jnp.exp(change)
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return -gain.mean(where=batch["mask"]), abs(change).max()

    gradients, gap = jax.grad(loss, has_aux=True)(weights)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, gap


def training() -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and its gap between the two logprobs."""
    weights = initial_weights()
    state = optimizer.init(weights)
    model = jax_mpk.StepModel(forward, weights, empty_cache(1), context=CONTEXT, stop_tokens=[STOP])
    engine = jax_mpk.Engine(model, max_batch=len(PROMPTS) * SAMPLES, batch_sizes=[])
    prompts = PROMPTS.repeat(SAMPLES, axis=0)
    for step in range(STEPS):
        engine.update_weights(weights)
        drawn = engine.rollout(PROMPTS.tolist(), n=SAMPLES, max_tokens=NEW_TOKENS, temperature=1, seed=step)
        engine.release()
        rewards = rewards_of(prompts, np.where(drawn.mask, drawn.tokens, -1))
        batch = {"tokens": drawn.tokens, "mask": drawn.mask, "logprobs": drawn.logprobs}
        weights, state, gap = train(weights, state, batch | {"prompts": prompts, "rewards": rewards})
        yield float(rewards.mean()), float(gap)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
    for step, (reward, gap) in enumerate(training()):
        assert gap < 1e-4
        if step % 10 == 9:
            print(f"Step {step + 1}: mean reward {reward:.2f}")
    print("Every sampled logprob matches XLA's, in the training pass.")
