"""An MLP or a mixture of them, in each way of routing and of dispatching."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.features.matrices import F32, multiply, random_matrix
from benchmarks.features.variants import Sizes, Variant
from benchmarks.forms import Draw

Arrays = dict[str, Any]


def random_mlp(variant: Variant, sizes: Sizes, dtype: Any, draw: Draw) -> Arrays:
    width, hidden = sizes.width, sizes.mlp_width

    def gated(*lead: int) -> Arrays:
        shapes = {"up": (*lead, 2 * hidden, width), "down": (*lead, width, hidden)}
        return {
            name: random_matrix(variant.weights, shape, sizes.scale_group, dtype, draw)
            for name, shape in shapes.items()
        }

    if variant.mlp == "dense":
        return gated()
    weights = {"router": draw((sizes.experts, width), dtype, 0, width**-0.5), "experts": gated(sizes.experts)}
    if variant.mlp in ("einsum_in_out", "ragged"):
        weights["experts"] = jax.tree.map(lambda stack: stack.swapaxes(1, 2), weights["experts"])
    if variant.routing in ("sigmoid", "grouped"):
        weights["balance"] = draw((sizes.experts,), F32, 0, 0.1)
    if variant.shared != "none":
        weights["shared"] = gated()
    if variant.shared == "gated":
        weights["shared_gate"] = draw((width, 1), dtype, 0, width**-0.5)
    return weights


def mlp(variant: Variant, sizes: Sizes, weights: Arrays, x: Array) -> Array:
    """For tokens [N, width]."""
    gated = partial(_gated, variant.weights)
    if variant.mlp == "dense":
        return gated(weights, x)
    shares, chosen = _route(variant.routing, sizes, weights, x)
    y = _dispatch(variant, weights["experts"], x, shares.astype(x.dtype), chosen)
    if variant.shared == "gated":
        return y + jax.nn.sigmoid(x @ weights["shared_gate"]) * gated(weights["shared"], x)
    return y + gated(weights["shared"], x) if variant.shared == "added" else y


def _activate(both: Array) -> Array:
    gate, up = jnp.split(both, 2, -1)
    return jax.nn.silu(gate) * up


def _gated(spelling: str, weights: Arrays, x: Array) -> Array:
    return multiply(spelling, _activate(multiply(spelling, x, weights["up"])), weights["down"])


def _route(routing: str, sizes: Sizes, weights: Arrays, x: Array) -> tuple[Array, Array]:
    """The chosen experts' shares and their numbers, both [N, K]."""
    logits = jnp.einsum("ni,ei->ne", x, weights["router"], preferred_element_type=F32)
    if routing == "top_softmax":
        best, chosen = lax.top_k(logits, sizes.chosen)
        return jax.nn.softmax(best), chosen
    if routing == "softmax_top":
        shares, chosen = lax.top_k(jax.nn.softmax(logits), sizes.chosen)
        return shares / shares.sum(-1, keepdims=True), chosen

    scores = jax.nn.sigmoid(logits)
    ranked = scores + weights["balance"]
    if routing == "grouped":  # as in DeepSeek-V3: a group is as good as its two best experts
        groups = ranked.reshape(len(x), sizes.expert_groups, -1)
        _, kept = lax.top_k(lax.top_k(groups, 2)[0].sum(-1), sizes.expert_groups // 2)
        is_kept = (kept[:, :, None] == jnp.arange(sizes.expert_groups)).any(1)
        ranked = jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(ranked.shape)
    _, chosen = lax.top_k(ranked, sizes.chosen)
    shares = jnp.take_along_axis(scores, chosen, -1)
    return shares / shares.sum(-1, keepdims=True), chosen


def _dispatch(variant: Variant, experts: Arrays, x: Array, shares: Array, chosen: Array) -> Array:
    up, down = experts["up"]["values"], experts["down"]["values"]

    def one(x: Array, expert: Array) -> Array:
        return _gated(variant.weights, jax.tree.map(lambda stack: stack[expert], experts), x)

    match variant.mlp:
        case "einsum":
            hidden = _activate(jnp.einsum("ni,nkoi->nko", x, up[chosen]))
            results = jnp.einsum("nki,nkoi->nko", hidden, down[chosen])
        case "einsum_in_out":  # the last product sums over the experts too
            hidden = _activate(jnp.einsum("ni,nkio->nko", x, jnp.take(up, chosen, axis=0)))
            return jnp.einsum("nki,nkio->no", hidden * shares[..., None], jnp.take(down, chosen, axis=0))
        case "multiply_sum":
            hidden = _activate((up[chosen].astype(F32) * x[:, None, None]).sum(-1).astype(x.dtype))
            hidden *= shares[..., None]
            return (down[chosen].astype(F32) * hidden[:, :, None]).sum(-1).sum(1).astype(x.dtype)
        case "vmap":
            results = jax.vmap(jax.vmap(one, (None, 0)))(x, chosen)
        case "sliced":
            results = jnp.array([[one(row, e) for e in own] for row, own in zip(x, chosen, strict=True)])
        case "ragged":
            order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(up))
            hidden = _activate(lax.ragged_dot(x[order // chosen.shape[1]], up, counts))
            results = lax.ragged_dot(hidden, down, counts)[jnp.argsort(order)].reshape(*chosen.shape, -1)
        case _:
            shares = jnp.einsum("nk,nke->ne", shares, jax.nn.one_hot(chosen, len(up), dtype=x.dtype))
            results = jnp.einsum("nei,eoi->neo", _activate(jnp.einsum("ni,eoi->neo", x, up)), down)
    return jnp.einsum("nko,nk->no", results, shares)
