"""Works out, at run time, which cache tiles can matter to attention."""

from collections.abc import Mapping

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import BF16, BOOL, F16, F32, I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, Expr, apply, clamp, const, from_index, select, symbol, within
from jax_mpk.compiler.ir.graph import Pin
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import Rewriter, replace, substitute, walk
from jax_mpk.compiler.target import Tuning

# A slot is hidden when its mask lies this far below its row's best. Its term then underflows for any
# logits within half of this, so a bias of -1e4 hides nothing and one of -1e9 does.
HIDDEN_GAP = 1e8
_ROUNDING_GAP = 2.0**-5  # and by this share of the best, which no rounding of the scores can close
_BOUNDED_OPS = frozenset({"tanh", "logistic", "erf", "sin", "cos"})
_MIN_TILES = 3  # finding the span of fewer costs more than reading them
_MAX_TAIL_TILES = 4
_ZERO = const(0, F32)


def tail_tiles(changed: Expr, s: Var, tile_slots: int) -> int:
    """How many tiles hold the rows that a concatenation appends to a cache, far from its filled slots."""
    tiles = ceil_div(s.size, tile_slots)
    for tail in range(min(_MAX_TAIL_TILES + 1, tiles - _MIN_TILES + 1)):
        if substitute(changed, {s: Var("s", min((tiles - tail) * tile_slots, s.size)).index}) is FALSE:
            return tail
    return 0


def visible_span(
    editor: Editor,
    score: Expr,
    vars: tuple[Var, Var, Var],
    tile_slots: int,
    tail: int,
    source: str,
    tuning: Tuning,
) -> tuple[Expr, Expr]:
    """For each group, the first tile with a slot that is not hidden, and one past the last.

    The cache's last `tail` tiles are always visited, and count as if they came right after the others.

    A row whose slots are all masked alike hides none, so it gets JAX's uniform softmax. If they are
    minus infinity, it needs none.
    """
    g, m, s = vars
    tiles = ceil_div(s.size, tile_slots)
    mask = _mask(score)
    if tiles < _MIN_TILES or mask is None or s not in mask.vars:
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

    tile_best = editor.reduce("max", [*used, tile], [slot], mask, F32, source)
    if tile_best.attr.size * samples > tuning.mask_per_task:
        editor.pin(tile_best.attr, Pin("aside"))
    row_best = editor.reduce("max", used, [tile], tile_best, F32, source)
    gap = apply(
        "add", apply("mul", apply("abs", row_best), const(_ROUNDING_GAP, F32)), const(HIDDEN_GAP, F32)
    )
    hidden = apply("le", tile_best, apply("sub", row_best, gap))
    hidden = apply("or", hidden, apply("not", within(tile.index, tiles - tail)))
    # One maximum finds both ends: of minus the tile, and of the tile plus one.
    reach = select(within(end.index, 1), from_index(-tile.index), from_index(tile.index + 1))
    span = editor.reduce(
        "max", [*groups, end], [*rows, tile], select(hidden, const(-tiles, I32), reach), I32, source
    )
    editor.pin(span.attr, Pin("aside"))
    first, last = (Rewriter(cut.part | {end: constant(side)})(span) for side in (0, 1))
    if not tail:
        return apply("neg", first), last
    last = apply("max", last, const(0, I32))
    return apply("min", apply("neg", first), last), apply("add", last, const(tail, I32))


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


def _mask(score: Expr) -> Expr | None:
    """The score less what the logit can add to it, which is taken as small; None if that is not plain."""
    masks: dict[Expr, Expr | None] = {}  # of the parts that have the logit in them
    for part in walk(score):
        if part.op == "symbol" or any(operand in masks for operand in part.operands):
            masks[part] = _mask_from_operands(part, masks)
    return masks.get(score, score)


def _mask_from_operands(score: Expr, known: Mapping[Expr, Expr | None]) -> Expr | None:
    if score.op == "symbol" or score.op in _BOUNDED_OPS:
        return _ZERO
    op, args = score.op, score.args[1:] if score.op == "select" else score.args
    masks = [mask for arg in args if (mask := known.get(arg, arg)) is not None]
    if len(masks) < len(args):
        return None
    if op == "select" and score.args[0] not in known:
        return select(score.args[0], *masks)
    if op in ("add", "sub", "max", "min"):
        return _ZERO if set(masks) == {_ZERO} else apply(op, *masks)
    if op == "round" and score.attr in (BF16, F16):
        return masks[0]
    varying = [mask for mask, arg in zip(masks, args, strict=True) if arg in known]
    if len(varying) == 1 and (op in ("mul", "neg") or (op == "div" and args[0] in known)):
        return _ZERO if varying[0] is _ZERO else apply(op, *masks)
    return None
