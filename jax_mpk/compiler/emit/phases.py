"""Prints one step of phases."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from jax_mpk.compiler.emit.comments import comment
from jax_mpk.compiler.emit.printer import Printer, combiner
from jax_mpk.compiler.ir.bits import is_stored_bits, to_bits
from jax_mpk.compiler.ir.dtypes import C_NAMES
from jax_mpk.compiler.ir.expr import FALSE, TRUE, Expr
from jax_mpk.compiler.ir.graph import identity
from jax_mpk.compiler.ir.index import ZERO
from jax_mpk.compiler.ir.layout import element_bytes, stored_type
from jax_mpk.compiler.ir.rewrite import Rewriter, loads
from jax_mpk.compiler.ir.tasks import Buffer, Local, Mailbox, Phase
from jax_mpk.compiler.loops import Loop, plan_loops, vector_start
from jax_mpk.compiler.target import Target


def print_step(out: Printer, phases: Sequence[Phase], target: Target, meanwhile: str = "") -> None:
    """Small loops start on different warps, and all wait for their data at once, after `meanwhile`."""
    for phase in phases:
        if phase.sorts:
            keys, ordered = out.arrays.name(phase.value.attr), out.arrays.name(phase.buffer)
            out.add(f"sort<{phase.buffer.size}, /*wanted=*/{phase.vars[0].size}>(w, {keys}, {ordered});")
    loops = plan_loops([phase for phase in phases if phase.guard is not FALSE and not phase.sorts], target)
    with out.block("{", sealed=True):
        names, first_thread, registers = [], 0, 0
        early: dict[int, dict[Expr, str]] = {}
        # A warp that has one loop polls sooner if it need not look at the others' loads.
        fetch_first = bool(meanwhile) or sum(loop.threads for loop in loops) > target.threads
        for at, loop in enumerate(loops):
            names.append(out.fresh("loop"))
            shape = f"/*rows=*/{loop.row.size}, /*steps=*/{loop.step.size}, /*team=*/{loop.team}"
            shape += f", /*unroll=*/{loop.unroll}, /*first_thread=*/{first_thread}"
            out.add(f"Loop<{shape}{', /*across=*/true' * loop.is_across}> {names[at]};")
            first_thread = (first_thread + loop.threads) % target.threads
            fits = registers + loop.registers <= target.tuning.fetch_registers
            if fetch_first and loop.is_resident and fits:
                registers += loop.registers
                early[at] = _fetch(out, loop, names[at], loop.waves[0] if loop.waves else (), {})
        if meanwhile:
            out.add(meanwhile)
        _clear(out, [phase.buffer for phase in phases if phase.is_keyed and isinstance(phase.buffer, Local)])
        _receive(out, [fetched for group in early.values() for fetched in group.items()])
        for at in sorted(range(len(loops)), key=lambda at: at not in early):
            _print_loop(out, loops[at], names[at], early.get(at))


def _clear(out: Printer, tables: Sequence[Local]) -> None:
    for table in tables:
        start = out.value(identity(table.op, table.dtype))
        out.add(f"clear<{table.parts}, {table.size}>({out.arrays.name(table)}, {start});")
    if tables:
        out.add("w.sync();")


def _fetch(
    out: Printer, loop: Loop, name: str, wave: Sequence[Expr], earlier: Mapping[Expr, str]
) -> dict[Expr, str]:
    fetched, first_lane = {}, Rewriter({loop.lane: ZERO})
    for access in wave:
        place, width = out.place(access), loop.lane.size if loop.lane in access.vars else 1
        fetched[access] = out.fresh("fetch", place.name, "fetched")
        guard = loop.guards.get(access)
        function = f"fetch<{width}{', /*guarded=*/true' * bool(guard)}>({name}, {place.name}, "
        function += "[&](int row, int step, int held) {"
        opening, start = f"auto {fetched[access]} = {function}", first_lane.index(place.at)
        if not (start.values or guard):  # which would get names, and need the lambda's own scope for them
            out.add(f"{opening} return {out.index(start)}; }});")
            continue
        with out.block(opening, "});", sealed=True):
            for inner in (inner for inner in loads(*start.values) if inner in earlier):
                _define_element(out, inner, f"{earlier[inner]}.get(w, row, step, held)", "0")
            at = f"{out.value(guard)} ? {out.index(start)} : Skipped()" if guard else out.index(start)
            out.add(f"return {at};")
    return fetched


def _receive(out: Printer, fetched: Sequence[tuple[Expr, str]]) -> None:
    polled = [name for access, name in fetched if isinstance(access.attr, Mailbox)]
    if polled:
        out.add(f"receive(w, {', '.join(polled)});")


def _print_loop(out: Printer, loop: Loop, name: str, fetched: dict[Expr, str] | None) -> None:
    out.expect(*(expr for phase in loop.phases for expr in phase.exprs))
    out.add(*dict.fromkeys(comment(f"Fills {phase.buffer}", phase.source) for phase in loop.phases))
    with out.block(f"{name}.rows([&](int row) {{", "});", [loop.row], sealed=True):
        totals, folds, members = {}, [], Counter[Local]()
        lanes = loop.lane.size if loop.is_across else 1
        for phase in loop.phases:
            if isinstance(local := phase.buffer, Local) and phase.over:
                total, start = out.fresh("total"), out.value(identity(local.op, local.dtype))
                out.add(f"{C_NAMES[local.dtype]} {total}[] = {{{', '.join([start] * lanes)}}};")
                totals[phase] = f"{total}[{'lane' if lanes > 1 else 0}]"
                shape = f"{combiner(local.op)}, {local.size}, /*first=*/{members[local]}"
                folds.append(f"{name}.fold<{shape}>({total}, {out.arrays.name(local)});")
                members[local] += loop.row.size * lanes
        with ExitStack() as blocks:
            if fetched is None:
                blocks.enter_context(out.block(f"{name}.batches([&] {{", "});"))
                fetched = {}
                for wave in loop.waves:
                    fetched |= _fetch(out, loop, name, wave, fetched)
                    _receive(out, [(access, fetched[access]) for access in wave])
            blocks.enter_context(out.block(f"{name}.steps([&](int step, int held) {{", "});", [loop.step]))
            _print_vector(out, loop, fetched, totals)
        out.add(*folds)


def _print_vector(out: Printer, loop: Loop, fetched: dict[Expr, str], totals: dict[Phase, str]) -> None:
    lane = loop.lane
    vectors: dict[Expr, str] = {}
    for access in loads(*(expr for phase in loop.phases for expr in phase.exprs)):
        whole = not isinstance(access.attr, Local) or access.attr.parts == 1
        if access in fetched:
            text = f"{fetched[access]}.get(w, row, step, held)"
        elif whole and lane in access.vars and vector_start(access.attr, access.indices, lane):
            place = out.place(access)
            text = f"load<{lane.size}>(w, {place.name}, {out.index(place.at - lane.index)})"
        else:
            continue
        vector = out.fresh("in", out.place(access).name, "vector")
        out.add(f"const auto {vector} = {text};")
        if lane in access.vars:
            vectors[access] = vector
        else:
            _define_element(out, access, vector, "0")

    stores, packs, computed = [], {}, list(loop.phases)
    for phase in loop.phases:
        start = vector_start(phase.buffer, phase.indices, lane)
        if lane.size == 1 or start is None or phase.over or phase.is_keyed or lane in phase.guard.vars:
            continue
        array, at, _ = out.arrays.place(phase.buffer, phase.indices)
        if phase.value in vectors and _is_laid_out_alike(phase.value.attr, phase.buffer):
            vector = vectors[phase.value]
            computed.remove(phase)
        else:
            vector = packs[phase] = out.fresh("out", array, "vector")
            out.add(f"auto {vector} = pack_for<{lane.size}>({array});")
        stores.append(f"{_guard(out, phase)}store({array}, {out.index(at - lane.index)}, {vector});")
    with ExitStack() as blocks:
        if lane.size > 1 and computed:
            header = f"MPK_UNROLL for (int lane = 0; lane < {lane.size}; ++lane) {{"
            blocks.enter_context(out.block(header, vars=[lane]))
        for access, vector in vectors.items():
            _define_element(out, access, vector, "lane")
        for phase in computed:
            value = out.value(phase.value)
            if isinstance(phase.buffer, Local) and phase.over:
                total = totals[phase]
                out.add(f"{total} = op_{phase.buffer.op}({total}, {value});")
            elif isinstance(table := phase.buffer, Local) and phase.is_keyed:
                place = out.arrays.place(table, phase.indices)
                shape = f"{combiner(table.op)}, {table.parts}, {table.size}, /*steps=*/{loop.step.size}"
                where = f"{out.value(phase.guard)}, {out.index(place.at)}"
                out.add(f"join<{shape}>({place.name}, step, {where}, {value});")
            elif phase in packs:
                out.add(f"{packs[phase]}.set(lane, {value});")
            else:
                place = out.arrays.place(phase.buffer, phase.indices)
                out.add(f"{_guard(out, phase)}put({place.name}, {out.index(place.at)}, {value});")
    out.add(*stores)


def _define_element(out: Printer, access: Expr, vector: str, lane: str) -> None:
    out.define(access, f"{vector}[{lane}]")
    if is_stored_bits(bits := to_bits(access, access.attr.dtype)):
        out.define(bits, f"{C_NAMES[bits.dtype]}({vector}.bits({lane}))")


def _is_laid_out_alike(source: Buffer, target: Buffer) -> bool:
    """Whether a vector's bytes can be stored as they were loaded. A mailbox's NaNs must be checked."""
    layouts = {(stored_type(array), element_bytes(array)) for array in (source, target)}
    return len(layouts) == 1 and not isinstance(target, Mailbox)


def _guard(out: Printer, phase: Phase) -> str:
    return "" if phase.guard is TRUE else f"if ({out.value(phase.guard)}) "
