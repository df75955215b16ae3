"""Works out, at run time, which cache tiles can matter to attention."""

from jax_mpk.compiler.fuse.flow import Flow
from jax_mpk.compiler.ir.dtypes import BOOL, F32, I32
from jax_mpk.compiler.ir.expr import Expr, apply, clamp, const, from_index, select, symbol, within
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import Rewriter, replace, substitute, walk

# A slot is hidden when its mask lies this far below its row's best. Its term then underflows for any
# logits within half of this, so a bias of -1e4 hides nothing and one of -1e9 does.
HIDDEN_GAP = 1e8
_MIN_TILES = 3  # finding the span of fewer costs more than reading them
_MAX_MASK_PER_TASK = 4096
_ZERO = const(0, F32)


def visible_span(
    flow: Flow, score: Expr, vars: tuple[Var, Var, Var], tile_slots: int, source: str
) -> tuple[Expr, Expr]:
    """For each group, the first tile with a slot that is not hidden, and one past the last.

    A row whose slots are all masked alike hides none, so it gets JAX's uniform softmax.
    """
    g, m, s = vars
    tiles = -(-s.size // tile_slots)
    mask = _mask(score)
    if tiles < _MIN_TILES or s not in mask.vars:
        return const(0, I32), const(tiles, I32)

    cut = digits([index for expr in walk(mask) for index in expr.indices], [g, m])
    mask = substitute(mask, cut.join)
    used = [var for var in cut.vars if var in mask.vars]
    groups = [var for var in used if g in cut.part[var].vars]
    rows = [var for var in used if var not in groups]
    samples = 2 if _changes_once(mask, s) else tile_slots  # a tile's two ends then show all of its values
    tile, slot, end = Var("tile", tiles), Var("slot", samples), Var("end", 2)
    sampled = tile.index * tile_slots + slot.index * ((tile_slots - 1) // (samples - 1))
    mask = substitute(mask, {s: clamp(from_index(sampled), 0, s.size - 1)})

    graph = flow.graph
    tile_best = graph.reduce("max", [*used, tile], [slot], mask, F32, source)
    if tile_best.attr.size * samples > _MAX_MASK_PER_TASK:
        flow.stored.add(tile_best.attr)
    row_best = graph.reduce("max", used, [tile], tile_best, F32, source)
    hidden = apply("lt", tile_best, apply("sub", row_best, const(HIDDEN_GAP, F32)))
    # One maximum finds both ends: of minus the tile, and of the tile plus one.
    reach = select(within(end.index, 1), from_index(-tile.index), from_index(tile.index + 1))
    span = graph.reduce(
        "max", [*groups, end], [*rows, tile], select(hidden, const(-tiles, I32), reach), I32, source
    )
    flow.stored.add(span.attr)
    first, last = (Rewriter(cut.part | {end: constant(side)})(span) for side in (0, 1))
    return apply("neg", first), last


def _changes_once(mask: Expr, s: Var) -> bool:
    """Whether the slot enters a mask only by being compared with one bound."""
    for test in walk(mask):
        if test.op in ("lt", "le"):
            for position, bound in (test.args, test.args[::-1]):
                is_ramp = position.op == "index" and position.indices[0].is_linear_in(s)
                if (
                    is_ramp
                    and s not in bound.vars
                    and s not in replace(mask, {test: symbol("test", BOOL, [])}).vars
                ):
                    return True
    return False


def _mask(score: Expr) -> Expr:
    """The score with the logit, and whatever is not plainly added to it or put in its place, as zero."""
    if not any(expr.op == "symbol" for expr in walk(score)):
        return score
    args = score.args
    if score.op == "round":
        return _mask(args[0])
    if score.op == "select" and _mask(args[0]) is args[0]:
        return select(args[0], _mask(args[1]), _mask(args[2]))
    if score.op in ("add", "sub"):
        return apply(score.op, _mask(args[0]), _mask(args[1]))
    if (score.op == "mul" and any(arg.op == "const" for arg in args)) or (
        score.op == "div" and args[1].op == "const"
    ):
        return apply(score.op, _mask(args[0]), _mask(args[1]))
    return _ZERO
