"""Attention of several tokens over a contiguous, a paged or a latent cache."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.features.matrices import F32, multiply, random_matrix
from benchmarks.features.variants import Sizes, Variant
from benchmarks.forms import Draw

Arrays = dict[str, Any]

# Batch, key-value head, slot, page, slot in a page, slot in the whole pool, and feature.
_LAYOUTS = {
    "contiguous": "bksd",
    "paged": "pkid",
    "paged_slots": "pikd",
    "paged_heads": "kpid",
    "paged_flat": "fkd",
}


class Place(NamedTuple):
    lengths: Array  # [B]: the new tokens fill the slots from here
    positions: Array  # [B, T]
    visible: Array  # [B, T, S]
    table: Array | None  # [B, S / page]: each row's pages


def pool_pages(sizes: Sizes) -> int:
    """Three are spare, so that the pool is not the size of the rows."""
    return sizes.batch * sizes.capacity // sizes.page + 3


def random_attention(variant: Variant, sizes: Sizes, dtype: Any, draw: Draw) -> Arrays:
    width, heads, size = sizes.width, sizes.heads, sizes.head_size

    def matrix(*shape: int) -> Arrays:
        return random_matrix(variant.weights, shape, sizes.scale_group, dtype, draw)

    if not variant.cache.startswith("latent"):
        return {"qkv": matrix((heads + 2 * sizes.kv_heads) * size, width), "out": matrix(width, heads * size)}
    return {
        "q": matrix(heads * (size + size // 2), width),
        "compress": matrix(sizes.latent + size // 2, width),
        "latent_norm": draw((sizes.latent,), dtype, 1, 0.1),
        "to_keys": draw((heads, size, sizes.latent), dtype, 0, sizes.latent**-0.5),
        "to_values": draw((heads, size, sizes.latent), dtype, 0, sizes.latent**-0.5),
        "out": matrix(width, heads * size),
    }


def random_layer_cache(variant: Variant, sizes: Sizes, dtype: Any, draw: Draw) -> Arrays:
    if variant.cache.startswith("latent"):
        widths = {"latent": sizes.latent, "rotary": sizes.head_size // 2}
        return {name: draw((sizes.batch, sizes.capacity, size), dtype, 0, 1) for name, size in widths.items()}
    size_of = {"b": sizes.batch, "k": sizes.kv_heads, "s": sizes.capacity, "d": sizes.head_size}
    size_of |= {"p": pool_pages(sizes), "i": sizes.page, "f": pool_pages(sizes) * sizes.page}
    shape, cache = tuple(size_of[letter] for letter in _LAYOUTS[variant.cache]), {}
    for name in ("keys", "values"):
        if variant.cache_type == "same":
            cache[name] = draw(shape, dtype, 0, 1)
        else:
            cache[name] = draw(shape, jnp.int8, 0, 30)
            cache[f"{name}_scale"] = draw((*shape[:-1], 1), dtype, 1 / 30, 1 / 300)
    return cache


def norm(x: Array, gain: Array) -> Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def attention(
    variant: Variant, sizes: Sizes, weights: Arrays, cache: Arrays, x: Array, place: Place
) -> tuple[Array, Arrays]:
    """For x [B, T, width]."""
    attend = _latent if variant.cache.startswith("latent") else _grouped
    mixed, cache = attend(variant, sizes, weights, cache, x, place)
    return multiply(variant.weights, mixed.reshape(*x.shape[:2], -1), weights["out"]), cache


def _rotated(x: Array, positions: Array) -> Array:
    pairs = x.shape[-1] // 2
    angles = positions[..., None, None] * 1e4 ** -(jnp.arange(pairs) / pairs)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _appended(array: Array, new: Array, lengths: Array, axis: int) -> Array:
    if len(array) == 1:
        return lax.dynamic_update_slice_in_dim(array, new, lengths[0], axis)
    return jax.vmap(partial(lax.dynamic_update_slice_in_dim, axis=axis - 1))(array, new, lengths)


def _written(kind: str, page: int, array: Array, new: Array, place: Place) -> Array:
    """`new` is [B, T, KV, D]."""
    new = new.astype(array.dtype)
    if place.table is None:
        return _appended(array, new.swapaxes(1, 2), place.lengths, 2)
    slots = place.lengths[:, None] + jnp.arange(new.shape[1])
    pages, offsets = jnp.take_along_axis(place.table, slots // page, 1), slots % page
    match kind:
        case "paged":
            return array.at[pages, :, offsets].set(new)
        case "paged_slots":
            return array.at[pages, offsets].set(new)
        case "paged_heads":
            return array.at[:, pages, offsets].set(new.transpose(2, 0, 1, 3))
    return array.at[(pages * page + offsets).ravel()].set(new.reshape(-1, *new.shape[2:]), mode="drop")


def _read(kind: str, page: int, array: Array, table: Array | None) -> Array:
    """[B, KV, S, D]."""
    if table is None:
        return array
    match kind:
        case "paged":
            rows = array[table].swapaxes(1, 2)
        case "paged_slots":
            return jnp.take(array, table, axis=0).reshape(len(table), -1, *array.shape[2:]).swapaxes(1, 2)
        case "paged_heads":
            rows = jax.vmap(lambda own: array[:, own])(table)
        case _:
            return array[(table[..., None] * page + jnp.arange(page)).reshape(len(table), -1)].swapaxes(1, 2)
    return rows.reshape(*rows.shape[:2], -1, rows.shape[-1])


def _grouped(
    variant: Variant, sizes: Sizes, weights: Arrays, cache: Arrays, x: Array, place: Place
) -> tuple[Array, Arrays]:
    heads = multiply(variant.weights, x, weights["qkv"]).reshape(*x.shape[:2], -1, sizes.head_size)
    q, k, v = jnp.split(heads, [sizes.heads, sizes.heads + sizes.kv_heads], 2)
    q, new = _rotated(q, place.positions), {"keys": _rotated(k, place.positions), "values": v}
    if variant.cache_type != "same":
        for name in ("keys", "values"):
            scale = jnp.abs(new[name].astype(F32)).max(-1, keepdims=True) / 127
            new |= {name: jnp.round(new[name] / scale), f"{name}_scale": scale}
    cache = {name: _written(variant.cache, sizes.page, cache[name], new[name], place) for name in cache}
    rows = {name: _read(variant.cache, sizes.page, array, place.table) for name, array in cache.items()}
    keys, values = rows["keys"].astype(x.dtype), rows["values"].astype(x.dtype)
    if variant.cache_type == "int8":
        keys, values = keys * rows["keys_scale"], values * rows["values_scale"]

    q = q.reshape(*x.shape[:2], sizes.kv_heads, -1, sizes.head_size)
    scores = jnp.einsum("btkgd,bksd->bktgs", q, keys, preferred_element_type=F32) * sizes.head_size**-0.5
    if variant.cache_type == "int8_scores":
        scores *= rows["keys_scale"][:, :, None, None, :, 0]
    shares = jax.nn.softmax(jnp.where(place.visible[:, None, :, None], scores, -1e30))
    if variant.cache_type == "int8_scores":
        shares *= rows["values_scale"][:, :, None, None, :, 0]
    return jnp.einsum("bktgs,bksd->btkgd", shares.astype(x.dtype), values), cache


def _latent(
    variant: Variant, sizes: Sizes, weights: Arrays, cache: Arrays, x: Array, place: Place
) -> tuple[Array, Arrays]:
    """DeepSeek's. Either the queries are carried into the latent space, or the whole cache out of it."""
    q = multiply(variant.weights, x, weights["q"]).reshape(*x.shape[:2], sizes.heads, -1)
    q, q_rotary = q[..., : sizes.head_size], _rotated(q[..., sizes.head_size :], place.positions)
    latent, rotary = jnp.split(multiply(variant.weights, x, weights["compress"]), [sizes.latent], -1)
    rotary = _rotated(rotary[:, :, None], place.positions)[:, :, 0]
    latent = _appended(cache["latent"], norm(latent, weights["latent_norm"]), place.lengths, 1)
    rotary = _appended(cache["rotary"], rotary, place.lengths, 1)

    score = partial(jnp.einsum, preferred_element_type=F32)
    if variant.cache == "latent":
        scores = score("bthc,bsc->bths", jnp.einsum("bthd,hdc->bthc", q, weights["to_keys"]), latent)
    else:
        scores = score("bthd,bshd->bths", q, jnp.einsum("bsc,hdc->bshd", latent, weights["to_keys"]))
    scores = (scores + score("bthr,bsr->bths", q_rotary, rotary)) * (1.5 * sizes.head_size) ** -0.5
    shares = jax.nn.softmax(jnp.where(place.visible[:, :, None], scores, -1e30)).astype(x.dtype)
    if variant.cache == "latent":
        mixed = jnp.einsum(
            "bthc,hdc->bthd", jnp.einsum("bths,bsc->bthc", shares, latent), weights["to_values"]
        )
    else:
        mixed = jnp.einsum(
            "bths,bshd->bthd", shares, jnp.einsum("bsc,hdc->bshd", latent, weights["to_values"])
        )
    return mixed, {"latent": latent, "rotary": rotary}
