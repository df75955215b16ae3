"""Reductions over axes, windows and prefixes."""

from jax_mpk.compiler.importer.rules.histograms import running_counts
from jax_mpk.compiler.importer.rules.pointwise import combine
from jax_mpk.compiler.importer.rules.views import flipped, padded
from jax_mpk.compiler.importer.table import Lowering, rule
from jax_mpk.compiler.importer.values import Site, Value, axis_indices, replaced
from jax_mpk.compiler.ir.dtypes import compute_type
from jax_mpk.compiler.ir.expr import select, within
from jax_mpk.compiler.ir.graph import identity
from jax_mpk.compiler.ir.index import Var, indices_of, variables

# A prefix of up to this many elements is one masked reduction.
_BLOCK = 64


def cumulative(site: Site, op: str, x: Value, axis: int) -> Value:
    """Inclusive prefixes. A long axis is cut into blocks, whose totals are accumulated in turn."""
    if op == "add" and (sums := running_counts(site, x, axis)):
        return sums
    size, indices, neutral = x.shape[axis], axis_indices(x.shape), identity(op, x.dtype)
    step, wide = Var("r0", min(size, _BLOCK)), compute_type(x.dtype)
    block, place = indices[axis] // _BLOCK, indices[axis] % _BLOCK
    term = x.at(replaced(indices, axis, (block * _BLOCK + step.index) % size))
    masked = select(within(place - step.index, _BLOCK), term, neutral)
    if size <= _BLOCK:
        return site.reduce(op, [step], masked, x.shape, x.dtype)
    own = site.reduce(op, [step], masked, x.shape, wide)
    # The last block precedes nothing, so only whole blocks need totals.
    blocks = (size - 1) // _BLOCK
    shape = replaced(x.shape, axis, blocks)
    outer = axis_indices(shape)
    totals = site.reduce(
        op, [step], x.at(replaced(outer, axis, outer[axis] * _BLOCK + step.index)), shape, wide
    )
    earlier = cumulative(site, op, totals, axis).at(replaced(indices, axis, (block - 1) % blocks))
    return site.map(
        combine(op, select(within(block - 1, blocks), earlier, neutral), own.expr), x.shape, x.dtype
    )


def _over_axes(op: str) -> Lowering:
    def lower(site: Site, x: Value) -> Value:
        reduced = sorted(site.params["axes"])
        over = variables("r", [x.shape[axis] for axis in reduced])
        kept, summed = iter(site.indices), iter(indices_of(over))
        return site.reduce(
            op, over, x.at([next(summed if d in reduced else kept) for d in range(len(x.shape))])
        )

    return lower


def _over_prefixes(op: str) -> Lowering:
    def lower(site: Site, x: Value) -> Value:
        axis = site.params["axis"]
        flips = [axis] if site.params["reverse"] else []
        return flipped(cumulative(site, op, flipped(x, flips), axis), flips)

    return lower


def _over_windows(op: str) -> Lowering:
    def lower(site: Site, x: Value) -> Value:
        params = site.params
        over = variables("r", params["window_dimensions"])
        along = zip(
            site.indices,
            params["window_strides"],
            over,
            params["window_dilation"],
            params["padding"],
            strict=True,
        )
        positions = [i * stride + tap.index * spacing - low for i, stride, tap, spacing, (low, _) in along]
        return site.reduce(op, over, padded(x, identity(op, x.dtype), positions, params["base_dilation"]))

    return lower


rule("reduce_sum", pairs="halves", rounds=True)(_over_axes("add"))
rule("reduce_prod", rounds=True)(_over_axes("mul"))
rule("cumsum", pairs="halves", rounds=True)(_over_prefixes("add"))
rule("cumprod", rounds=True)(_over_prefixes("mul"))
rule("reduce_window_sum", pairs="halves", rounds=True)(_over_windows("add"))
for _op in ("max", "min", "and", "or", "xor"):
    rule(f"reduce_{_op}")(_over_axes(_op))
for _op in ("max", "min"):
    rule(f"cum{_op}")(_over_prefixes(_op))
    rule(f"reduce_window_{_op}")(_over_windows(_op))
