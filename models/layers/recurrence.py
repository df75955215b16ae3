"""The parts of recurrent layers: a short convolution, the gated delta rule and Mamba-2's scan.

Each takes its array of a layer's State, and gives it back with the span's rows advanced. One token takes the
plain step. Several are cut into blocks, within which the recurrence is a few matrix products. Pieces of
prompts that are packed in one row must each begin a block. A mixed step has a part of each kind.

A tree of draft tokens is one block, in which each token follows its ancestors. The state takes in only the
nodes that the span keeps, so it never has to take a token back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..caches import Split
from . import Factory
from .attention import Span
from .prefill_attention import Chunk

BLOCK = 64

Held = jax.Array | Split


class ShortConvolution(nnx.Module):
    """Mixes each channel with its own last few values."""

    def __init__(self, channels: int, taps: int, make: Factory, bias: bool = False) -> None:
        self.weight = nnx.Param(jnp.zeros((channels, 1, taps), make.dtype))
        self.bias = nnx.Param(jnp.zeros(channels, make.dtype)) if bias else None

    def __call__(self, x: jax.Array, span: Span, inputs: Held) -> tuple[jax.Array, Held]:
        """For x [B, T, channels], the result in float32."""
        if isinstance(inputs, Split):
            return _in_two_parts(self, [x], span, inputs)
        weight, earlier = self.weight[...].astype(jnp.float32), _unless_first(_own_rows(inputs, span), span)
        if span.chunk is not None:
            shifted, latest = _shifted_in(span.chunk, x, earlier)
        else:
            shifted, latest = (
                _shifted(x, earlier) if span.ancestors is None else _shifted_along(span, x, earlier)
            )
        taps = [each * weight[:, 0, tap] for tap, each in enumerate(shifted)]
        mixed = sum(taps[1:], taps[0])
        return mixed if self.bias is None else mixed + self.bias[...], _with_rows(inputs, latest, span)


def _shifted(x: jax.Array, earlier: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """What each tap meets, oldest first, and each row's latest inputs."""
    count, joined = x.shape[1], jnp.concatenate([earlier, x], 1)
    return [joined[:, tap : tap + count] for tap in range(earlier.shape[1] + 1)], joined[:, count:]


def _shifted_in(chunk: Chunk, x: jax.Array, earlier: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The same for packed pieces, each of which follows its own earlier inputs."""
    pieces, kept, channels = earlier.shape
    joined = jnp.concatenate([x[0], earlier.reshape(-1, channels)])

    def at(piece: jax.Array, place: jax.Array) -> jax.Array:
        first = jnp.where(place < 0, chunk.size + (piece + 1) * kept, chunk.offsets[piece])
        return jnp.take(joined, first + place, axis=0, mode="clip")

    shifted = [at(chunk.owners, chunk.places + back)[None] for back in range(-kept, 0)]
    return [*shifted, x], at(jnp.arange(pieces)[:, None], chunk.lengths[:, None] + jnp.arange(-kept, 0))


def _shifted_along(span: Span, x: jax.Array, earlier: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The same for trees, in which a tap meets a node's ancestors."""
    ancestors = span.ancestors
    assert ancestors is not None and span.kept is not None
    count, joined = earlier.shape[1], jnp.concatenate([earlier, x], 1)
    depths, nodes = span.positions - span.positions[:, :1], jnp.arange(x.shape[1])

    def at(places: jax.Array) -> jax.Array:
        return jnp.take_along_axis(joined, count + places[..., None], 1, mode="clip")

    def above(depth: jax.Array) -> jax.Array:
        is_there = ancestors & (depths[:, None] == depth[..., None])
        return at(jnp.where(depth < 0, depth, jnp.where(is_there, nodes, 0).max(-1)))

    return [*(above(depths + back) for back in range(-count, 0)), x], at(
        span.kept[:, None] + jnp.arange(-count, 0)
    )


def gated_delta(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    log_decays: jax.Array,
    rates: jax.Array,
    span: Span,
    memory: Held,
) -> tuple[jax.Array, Held]:
    """Each token decays the memory [rows, H, K, V], moves its key's entry towards its value, and reads.

    Queries and keys are [B, T, H, K], values and the result [B, T, H, V], and the others [B, T, H].
    """
    if isinstance(memory, Split):
        return _in_two_parts(gated_delta, [queries, keys, values, log_decays, rates], span, memory)
    held = _own_rows(memory, span)
    if _is_one_step(span):
        query, key = queries[:, 0, :, :, None], keys[:, 0, :, :, None]
        held = held * _unless_first(jnp.exp(log_decays[:, 0]), span)[..., None, None]
        change = (values[:, 0] - (held * key).sum(-2)) * rates[:, 0, :, None]
        held = held + key * change[:, :, None]
        return (held * query).sum(-2)[:, None], _with_rows(memory, held, span)

    count = queries.shape[1]
    queries, keys, values, rates = (_blocks(x, span) for x in (queries, keys, values, rates[..., None]))
    since_start, between, until_end, overall = _decays(_blocks(log_decays[..., None], span), span)
    # A token's change depends on the earlier ones in its block, which makes a triangular system.
    is_in_step = span.sampled is not None or span.ancestors is not None
    inverse = _inverse(rates * (keys @ keys.mT) * between, is_in_step)
    written, recalled = inverse @ (rates * values), inverse @ (rates * since_start * keys)

    lasting = (keys * until_end).mT
    if span.ancestors is not None:  # one small block, whose map would be most of the work
        starts = _unless_first(held, span)
        changes = written - recalled @ starts
        held = (overall * starts + lasting @ changes)[0]
    else:  # a whole block is one affine map of the memory, so the loop over blocks holds a single product
        maps = overall, lasting @ recalled, lasting @ written
        held, starts = _through_blocks(lambda held, a, b, c: a * held - b @ held + c, held, maps, span)
        changes = written - recalled @ starts
    read = (queries * since_start) @ starts + ((queries @ keys.mT) * between) @ changes
    return _tokens(read, count), _with_rows(memory, held, span)


def selective_scan(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    log_decays: jax.Array,
    span: Span,
    memory: Held,
) -> tuple[jax.Array, Held]:
    """Each token decays the memory [rows, H, V, K], adds its value times its key, and reads.

    Shapes are as for gated_delta. Mamba's papers call the queries C, the keys B and the values x.
    """
    if isinstance(memory, Split):
        return _in_two_parts(selective_scan, [queries, keys, values, log_decays], span, memory)
    held = _own_rows(memory, span)
    if _is_one_step(span):
        held = held * _unless_first(jnp.exp(log_decays[:, 0]), span)[..., None, None]
        held = held + values[:, 0, :, :, None] * keys[:, 0, :, None]
        return (held * queries[:, 0, :, None]).sum(-1)[:, None], _with_rows(memory, held, span)

    count = queries.shape[1]
    queries, keys, values = (_blocks(x, span) for x in (queries, keys, values))
    since_start, between, until_end, overall = _decays(_blocks(log_decays[..., None], span), span)
    maps = overall, (values * until_end).mT @ keys
    held, starts = _through_blocks(lambda held, a, b: a * held + b, held, maps, span)
    read = since_start * (queries @ starts.mT) + ((queries @ keys.mT) * between) @ values
    return _tokens(read, count), _with_rows(memory, held, span)


def _in_two_parts(
    layer: Callable[..., tuple[jax.Array, Held]], arrays: list[jax.Array], span: Span, held: Split
) -> tuple[jax.Array, Split]:
    """For ragged rows. The first B each have a request. The others begin with request B's prompt."""
    assert span.owners is not None
    count, length = len(held.decoding), (span.owners == len(held.decoding)).sum(dtype=jnp.int32)
    chunk = Chunk(len(span.owners) - count, jnp.zeros(1, jnp.int32), length[None], "none")
    steps = span._replace(owners=None, positions=span.positions[:count])
    piece = steps._replace(
        first_slots=span.first_slots[count, None], positions=span.positions[count:].T, chunk=chunk
    )
    stepped, decoding = layer(*(x[:count] for x in arrays), steps, held.decoding)
    prefilled, prompt = layer(*(x[count:].swapaxes(0, 1) for x in arrays), piece, held.prompt)
    return jnp.concatenate([stepped, prefilled.swapaxes(0, 1)]), Split(decoding, prompt)


def _inverse(lower: jax.Array, is_in_step: bool) -> jax.Array:
    """Of the identity plus the part of each matrix that lies below its diagonal."""
    size = lower.shape[-1]
    inverse = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
    if not is_in_step:
        return jax.lax.linalg.triangular_solve(lower, inverse, left_side=True, lower=True, unit_diagonal=True)
    # A kernel has no solver. Each round joins pairs of the inverted blocks along the diagonal.
    for level in range((size - 1).bit_length()):
        block = np.arange(size) >> level
        is_joining = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse -= inverse @ jnp.where(is_joining, lower, 0) @ inverse
    return inverse


def _through_blocks(
    advance: Callable[..., jax.Array], held: jax.Array, maps: tuple[jax.Array, ...], span: Span
) -> tuple[jax.Array, jax.Array]:
    """The memory of each row or piece at its end, and the memory at the start of each block."""
    owners = jnp.zeros(len(maps[0]), jnp.int32) if span.chunk is None else span.chunk.owners[::BLOCK]

    def take_block(held: jax.Array, block: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        owner, own = block
        start = jax.lax.dynamic_slice_in_dim(held, owner, len(span.positions))
        return jax.lax.dynamic_update_slice_in_dim(held, advance(start, *own), owner, 0), start

    return jax.lax.scan(take_block, _unless_first(held, span), (owners, maps))


def _is_one_step(span: Span) -> bool:
    return span.chunk is None and span.positions.shape[1] == 1


def _own_rows(state: jax.Array, span: Span) -> jax.Array:
    if span.owners is not None:
        raise ValueError("A recurrent layer cannot take ragged rows: give each request a row of its own.")
    if span.request_slots is not None:
        return state.at[span.request_slots].get(mode="clip")
    if len(state) != len(span.positions):
        raise ValueError(
            f"The recurrent state has {len(state)} rows for a batch of {len(span.positions)}: "
            "make the cache with empty_cache(pages, page_size, rows=batch)."
        )
    return state


def _with_rows(state: jax.Array, own: jax.Array, span: Span) -> jax.Array:
    """A row whose request slot is out of range keeps nothing."""
    return own if span.request_slots is None else state.at[span.request_slots].set(own, mode="drop")


def _unless_first(kept: jax.Array, span: Span) -> jax.Array:
    """Zeros for each row that starts its text, whatever an earlier text left there."""
    first = span.positions[:, 0] if span.chunk is None else span.first_slots
    return jnp.where(jnp.expand_dims(first == 0, range(1, kept.ndim)), 0, kept)


def _blocks(x: jax.Array, span: Span) -> jax.Array:
    """[B, T, H, D] as [blocks, B, H, block, D]. Padding is zeros, which leave the memory as it is."""
    batch, count, *features = x.shape
    if span.chunk is not None:
        x = jnp.where(span.chunk.is_real[:, None, None], x, 0)
    block = min(BLOCK, count)
    x = jnp.pad(x, [(0, 0), (0, -count % block), (0, 0), (0, 0)])
    return x.reshape(batch, -1, block, *features).transpose(1, 0, 3, 2, 4)


def _tokens(blocks: jax.Array, count: int) -> jax.Array:
    _, batch, heads, _, size = blocks.shape
    return blocks.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)[:, :count]


def _decays(logs: jax.Array, span: Span) -> tuple[jax.Array, ...]:
    """For blocks [..., B, H, block, 1], how much survives: of the memory until each token, of each token
    (a column) until each later one (a row), of each token until the end, and of the memory until then.
    """
    if span.ancestors is None:
        follows, sums = jnp.tri(logs.shape[-2], dtype=bool), jnp.cumsum(logs, -2)
        end, is_kept = sums[..., -1:, :], jnp.asarray(True)
    else:
        assert span.kept is not None
        follows, is_kept = (
            span.ancestors[:, None],
            jnp.arange(logs.shape[-2])[:, None] < span.kept[:, None, None, None],
        )
        sums = jnp.where(follows, logs.mT, 0).sum(-1, keepdims=True)
        end = jnp.where(is_kept, logs, 0).sum(-2, keepdims=True)
    between, until_end = (
        jnp.where(follows, sums - sums.mT, -jnp.inf),
        jnp.where(is_kept, end - sums, -jnp.inf),
    )
    return tuple(map(jnp.exp, (sums, between, until_end, end)))
