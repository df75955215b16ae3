"""Models as users write them, each as StepModel's arguments, and what each writes by itself."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import log_softmax

import jax_mpk

VOCABULARY, WIDTH, CONTEXT = 259, 32, 64


def drawn(seed, **shapes):
    draw = np.random.default_rng(seed)
    return {
        name: jnp.asarray(draw.normal(0, 1.5 * shape[0] ** -0.5, shape), jnp.float32)
        for name, shape in shapes.items()
    }


def transformer_weights(seed=0):
    square = WIDTH, WIDTH
    weights = drawn(
        seed, table=(WIDTH, 264), places=(WIDTH, CONTEXT), q=square, k=square, v=square, out=square
    )
    return weights | drawn(seed + 1000, head=(WIDTH, VOCABULARY))


def attention_step(weights, cache, tokens, positions, constrain=lambda x: x):
    """Its cursor says where a token goes. With fewer slots than the context, they are a ring."""
    x = constrain(4 * (weights["table"].T[tokens[0]] + weights["places"].T[positions[0]]))
    slots = (cache["cursor"] + jnp.arange(len(x))) % len(cache["held"])
    new = {"keys": x @ weights["k"], "values": x @ weights["v"], "held": positions[0]}
    cache = {name: cache[name].at[slots].set(own) for name, own in new.items()} | {
        "cursor": cache["cursor"] + len(x)
    }
    scores = jnp.where(cache["held"] <= positions[0][:, None], x @ weights["q"] @ cache["keys"].T / 8, -1e30)
    x += jax.nn.softmax(scores) @ cache["values"] @ weights["out"]
    return (x @ weights["head"])[None], cache


def attention(weights=None, slots=CONTEXT, step=attention_step):
    keys = np.zeros((slots, WIDTH), np.float32)
    cache = {"keys": keys, "values": keys, "held": np.full(slots, CONTEXT), "cursor": 0}
    return step, transformer_weights() if weights is None else weights, cache


def recurrent():
    """Its empty state is not zero, and it holds a PRNG key."""

    def step(weights, cache, tokens, positions):
        def cell(state, x):
            return (state := jnp.tanh(state @ weights["recur"] + 4 * x)), state

        state, states = jax.lax.scan(cell, cache[0], weights["table"].T[tokens[0]])
        return (states @ weights["head"])[None], (state, cache[1])

    weights = drawn(0, table=(WIDTH, VOCABULARY), recur=(WIDTH, WIDTH), head=(WIDTH, VOCABULARY))
    return step, weights, (jnp.linspace(-1, 1, WIDTH), jax.random.key(0))


def ragged_experts():
    """In a scan of two layers. A token's second choice may be of no expert."""

    def layer(x, experts):
        chosen = jax.lax.top_k(x[:, :5], 2)[1].ravel()
        order = jnp.argsort(chosen)
        results = jax.lax.ragged_dot(x[order // 2], experts, jnp.bincount(chosen, length=4))
        return x + jnp.tanh(results[jnp.argsort(order)]).reshape(len(x), 2, -1).sum(1), None

    def step(weights, cache, tokens, positions):
        sums = cache + 4 * weights["table"].T[tokens[0]].cumsum(0)
        x, _ = jax.lax.scan(layer, jnp.sin(sums), weights["experts"].T.reshape(2, 4, WIDTH, WIDTH))
        return (x @ weights["head"])[None], sums[-1]

    weights = drawn(0, table=(WIDTH, VOCABULARY), experts=(WIDTH, 8 * WIDTH), head=(WIDTH, VOCABULARY))
    return step, weights, jnp.zeros(WIDTH)


class Stock(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.places = (
            nnx.Embed(VOCABULARY, WIDTH, rngs=rngs),
            nnx.Embed(CONTEXT, WIDTH, rngs=rngs),
        )
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=True, rngs=rngs)
        self.attention.init_cache((1, CONTEXT, WIDTH))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens, positions):
        x = 6 * (self.tokens(tokens) + self.places(positions))
        return self.head(x + 3 * self.attention(x))


def flax_attention():
    return jax_mpk.convert(Stock(nnx.Rngs(0)))


@functools.cache
def _jitted(step):
    return jax.jit(step)


def own_logprobs(parts, text):
    """After each token but the last, from the step itself, a token at a time."""
    (step, weights, cache), rows = parts, []
    with jax.default_matmul_precision("highest"):
        for position, token in enumerate(text[:-1]):
            logits, cache = _jitted(step)(weights, cache, np.array([[token]]), np.array([[position]]))
            rows.append(logits[0, 0])
    return log_softmax(np.array(rows, np.float64), -1)


def assert_own_text(parts, prompt, completion):
    expected = own_logprobs(parts, prompt + completion.tokens)[len(prompt) - 1 :]
    assert completion.tokens == expected.argmax(-1).tolist()
    if completion.logprobs:
        np.testing.assert_allclose(
            [each.logprob for each in completion.logprobs], expected.max(-1), atol=1e-4
        )


def traffic(engine, count=9, **options):
    """Requests of different lengths join and leave. Some prompts repeat an earlier one, or go on from it."""
    draw, requests = random.Random(0), []
    for number in range(count):
        prompt = draw.choices(range(5), k=[23, 1, 2, 7, 22, 5, 9, 3, 18][number % 9])
        prompt = requests[number - 3].prompt + prompt * (number % 2) if number in (3, 6, 7) else prompt
        requests.append(engine.submit(prompt, max_tokens=draw.choice([1, 9, 24]), logprobs=0, **options))
        for _ in range(draw.choice([0, 0, 3])):
            engine.step()
    return [(request.prompt, request.result()) for request in requests]
