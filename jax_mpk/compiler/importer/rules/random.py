"""Threefry keys and bits, exactly as XLA draws them. A key is a pair of 32-bit words."""

import math

from jax_mpk.compiler.importer.rules.bits import high_word, pack, with_const
from jax_mpk.compiler.importer.rules.views import concatenated, reshaped, view
from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import rule
from jax_mpk.compiler.importer.values import Site, Value, index_value
from jax_mpk.compiler.ir.dtypes import U32, U64
from jax_mpk.compiler.ir.expr import Expr, apply, cast, const, select, within
from jax_mpk.compiler.ir.index import Index, constant, flatten


def _hash(site: Site, key: Value, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """The block function, as one node for both of its words. `key` has the result's leading axes."""
    block = apply("threefry", key.expr, key.half(1).expr, first, second, dtype=U64)
    both = site.map(block, dtype=U64).expr
    return high_word(both), cast(both, U32)


def _key(site: Site, words: tuple[Expr, Expr]) -> Value:
    return site.map(words[0]).paired_with(site.map(words[1]))


def _counter(site: Site, key: Value) -> tuple[Index, int]:
    """An element's position among all that its key draws, and their number."""
    shape = site.shape[len(key.shape) :]
    return flatten(site.indices[len(key.shape) :], shape), math.prod(shape)


def _hash_counter(site: Site, key: Value) -> tuple[Expr, Expr]:
    counter, _ = _counter(site, key)
    return _hash(site, key, index_value(counter // 2**32, U32), index_value(counter % 2**32, U32))


def _stream_word(site: Site, key: Value, word: Index, words: int) -> Expr:
    """Without jax_threefry_partitionable, block n yields words n and n + half of one stream."""
    half = (words + 1) // 2
    partner = word % half + half
    second = select(within(partner, words), index_value(partner, U32), const(0, U32))
    return select(within(word, half), *_hash(site, key, index_value(word % half, U32), second))


def _one_stream(step: Step) -> str | None:
    words = 2 * math.prod(step.params["shape"])
    return None if step.params["partitionable"] or words < 2**32 else "it draws too many values from one key"


@rule("random_bits", pairs="whole", limit=_one_stream)
def _bits(site: Site, key: Value) -> Value:
    width = site.params["bit_width"]
    if site.params["partitionable"]:
        words = _hash_counter(site, key)
        return site.map(pack(*words) if width == 64 else cast(apply("xor", *words), site.dtype))
    counter, count = _counter(site, key)
    if width == 64:
        return site.map(pack(*(_stream_word(site, key, counter + n, 2 * count) for n in (0, count))))
    each = 32 // width
    word = _stream_word(site, key, counter // each, -(-count // each))
    if each > 1:
        word = apply("shift_right_logical", word, index_value(counter % each * width, U32))
    return site.map(cast(word, site.dtype))


@rule("random_split", pairs="whole", limit=_one_stream)
def _split(site: Site, key: Value) -> Value:
    if site.params["partitionable"]:
        return _key(site, _hash_counter(site, key))
    counter, count = _counter(site, key)
    first, second = (_stream_word(site, key, counter * 2 + n, 2 * count) for n in (0, 1))
    return _key(site, (first, second))


@rule("random_fold_in", pairs="whole")
def _fold_in(site: Site, key: Value, data: Value) -> Value:
    return _key(site, _hash(site, key, const(0, U32), cast(data.expr, U32)))


@rule("random_seed", pairs="whole")
def _seed(site: Site, seed: Value) -> Value:
    is_wide = seed.dtype.itemsize == 8
    high = cast(with_const("shift_right_logical", seed.expr, 32), U32) if is_wide else const(0, U32)
    return _key(site, (high, cast(seed.expr, U32)))


@rule("random_wrap", pairs="whole")
def _wrap(site: Site, data: Value) -> Value:
    first, second = (view(data, site.shape, (*site.indices, constant(n))) for n in (0, 1))
    return first.paired_with(second)


@rule("random_unwrap", pairs="whole")
def _unwrap(site: Site, key: Value) -> Value:
    return concatenated(site, [reshaped(key.half(n), (*key.shape, 1)) for n in (0, 1)], len(key.shape))


@rule("threefry2x32")
def _threefry(site: Site, key0: Value, key1: Value, first: Value, second: Value) -> list[Value]:
    return [site.map(word) for word in _hash(site, key0.paired_with(key1), first.expr, second.expr)]
