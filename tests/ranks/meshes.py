"""Small tensor-parallel steps, and the meshes of CPU devices that they run on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

WIDTH, HEAD, HEADS, HIDDEN, EXPERTS, VOCABULARY, SLOTS = 256, 64, 8, 512, 8, 1024, 320
LAYER_SPECS = {
    "qkv": P(None, None, "r"),
    "out": P("r"),
    "up": P(None, "r"),
    "down": P("r"),
    "router": P(),
    "experts": P("r"),
}
WEIGHT_SPECS = {"embedding": P("r"), "layers": [LAYER_SPECS] * 2}
CACHE_SPECS = [(P("r"), P("r"))] * 2


def mesh_of(*sizes, names=("r",)):
    return jax.make_mesh(sizes, names, (AxisType.Auto,) * len(sizes), devices=jax.devices("cpu"))


def decoder_arguments(dtype=jnp.float32):
    rng = np.random.default_rng(0)

    def normal(*shape, inputs):
        return (rng.normal(size=shape) / inputs**0.5).astype(dtype)

    def layer():
        return {
            "qkv": normal(3, WIDTH, HEADS * HEAD, inputs=WIDTH),
            "out": normal(HEADS * HEAD, WIDTH, inputs=HEADS * HEAD),
            "up": normal(WIDTH, HIDDEN, inputs=WIDTH),
            "down": normal(HIDDEN, WIDTH, inputs=HIDDEN),
            "router": normal(WIDTH, EXPERTS, inputs=WIDTH),
            "experts": normal(EXPERTS, WIDTH, WIDTH, inputs=WIDTH),
        }

    weights = {"embedding": normal(VOCABULARY, WIDTH, inputs=1), "layers": [layer(), layer()]}
    return weights, [tuple(np.zeros((HEADS, SLOTS, HEAD), dtype) for _ in "kv") for _ in range(2)]


def _normed(x):
    return x * lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32))) + 1e-6).astype(x.dtype)


def _own_row(table, number):
    """This rank's row with that number among all ranks' rows, and whether it has it."""
    own = number - lax.axis_index("r") * len(table)
    return table[jnp.clip(own, 0, len(table) - 1)], (own >= 0) & (own < len(table))


def decode(weights, cache, token, position):
    """Heads, hidden units, experts and the vocabulary are each divided among the ranks."""
    row, is_own = _own_row(weights["embedding"], token)
    x, updated = lax.psum(jnp.where(is_own, row, 0), "r"), []
    for layer, (keys, values) in zip(weights["layers"], cache, strict=True):
        query, key, value = ((_normed(x) @ matrix).reshape(-1, HEAD) for matrix in layer["qkv"])
        keys, values = keys.at[:, position].set(key), values.at[:, position].set(value)
        scores = jnp.einsum("hd,hsd->hs", query, keys).astype(jnp.float32) / HEAD**0.5
        shares = jax.nn.softmax(jnp.where(jnp.arange(SLOTS) <= position, scores, -jnp.inf)).astype(x.dtype)
        x += lax.psum(jnp.einsum("hs,hsd->hd", shares, values).ravel() @ layer["out"], "r")
        mixed = jax.nn.gelu(_normed(x) @ layer["up"]) @ layer["down"]
        gates = jax.nn.softmax(_normed(x) @ layer["router"])
        for chosen in (token % EXPERTS, (token + position) % EXPERTS):  # integers, so that both choose alike
            matrix, is_own = _own_row(layer["experts"], chosen)
            mixed += jnp.where(is_own, gates[chosen] * (_normed(x) @ matrix), 0)
        x += lax.psum(mixed, "r")
        updated.append((keys, values))
    logits = weights["embedding"] @ _normed(x) / WIDTH**0.5
    return lax.all_gather(logits - lax.pmax(logits.max(), "r"), "r", tiled=True), updated


def decode_many(step, mesh, steps):
    """Gives every rank's own copy of the logits of each step."""

    def loop(weights, cache):
        def once(cache, position):
            logits, cache = step(weights, cache, position * 37 % VOCABULARY, position)
            return cache, logits

        cache, logits = lax.scan(once, cache, jnp.arange(steps))
        return logits[None], cache

    specs = {"in_specs": (WEIGHT_SPECS, CACHE_SPECS), "out_specs": (P("r"), CACHE_SPECS)}
    return jax.jit(jax.shard_map(loop, mesh=mesh, check_vma=False, **specs))


def mixing(state):
    """Exact, and any wrong word spreads. An odd number of exchanges moves the slots from step to step."""
    for turn in range(3):
        state = state * 3 + jnp.roll(lax.psum(state ^ turn, "r"), 257)
    return state


def mixing_states(ranks, size=1000):
    return np.random.default_rng(ranks).integers(1 << 32, size=(ranks, size), dtype=np.uint32)


def mixed(states, steps):
    for _ in range(steps):
        for turn in range(3):
            states = states * np.uint32(3) + np.roll((states ^ np.uint32(turn)).sum(0, np.uint32), 257)
    return states


def on_each_rank(step, mesh):
    """`step` over arrays whose first axis counts the ranks."""
    spec = P(mesh.axis_names)

    def one_rank(*args):
        return jax.tree.map(lambda x: x[None], step(*jax.tree.map(lambda x: x[0], args)))

    return jax.jit(jax.shard_map(one_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
