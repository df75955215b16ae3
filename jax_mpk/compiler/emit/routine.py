"""Prints one stage as the body of a C++ struct, from parts that a heavy operation joins to its primitive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import NamedTuple, Protocol, runtime_checkable

from jax_mpk.compiler.emit.arrays import Address, Arrays
from jax_mpk.compiler.emit.comments import is_comment
from jax_mpk.compiler.emit.phases import print_step
from jax_mpk.compiler.emit.printer import Printer, indent
from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.ir.dtypes import C_NAMES, DType, compute_type
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.ir.tasks import LATE_STEP, Local, Stage
from jax_mpk.compiler.loops import plan_loops
from jax_mpk.compiler.target import Target


class Routine(NamedTuple):
    code: tuple[
        str, ...
    ]  # with no comments and with numbered names, so that layers which are alike are equal
    addresses: tuple[Address, ...]
    readable: Callable[[], list[str]]  # the same code for people


class RoutinePrinter:
    def __init__(self, stage: Stage, schedule: Schedule, memory: Memory, target: Target) -> None:
        self.memory, self.target = memory, target
        self._stage, self._awaited = stage, schedule.awaited(stage)
        self._is_fenced = any(wait.producer.kind == "fence" for wait in schedule.waits[stage])
        in_order = sorted(stage.prologue, key=lambda phase: phase.step)
        self._steps = {step: list(phases) for step, phases in groupby(in_order, lambda phase: phase.step)}
        self._late = [self._steps.pop(step) for step in list(self._steps) if step >= LATE_STEP]
        self._arrays = Arrays(stage, memory)
        self._parts: list[tuple[list[str], Printer | None]] = []

    def print(self) -> Routine:
        if self._stage.call:
            assert isinstance(self._stage.call, Printable)
            self._stage.call.emit(self)
        else:
            self._parts.append((["using Primitive = Light;"], None))
            with self.task() as out:
                if self._stage.kind == "fence":
                    out.add("w.signal_fence();")
                if self._is_fenced:
                    out.add("w.await_fence();")
                self.prologue(out)
        code = tuple(line for lines, _ in self._parts for line in lines if not is_comment(line))
        return Routine(code, tuple(self._arrays.addresses), self._readable)

    def primitive(
        self, name: str, types: Mapping[str, DType | Stream], values: Mapping[str, object], wrapper: str = ""
    ) -> None:
        """Declares the struct of parameters that the template `name` takes, through `nameShape`."""
        members = [
            f"using {key} = {_code(t) if isinstance(t, Stream) else C_NAMES[t]};" for key, t in types.items()
        ]
        members += [f"static constexpr auto k{key} = {_constant(value)};" for key, value in values.items()]
        primitive = f"{name}<{name}Shape<Parameters>>"
        primitive = f"{wrapper}<{primitive}>" if wrapper else primitive
        lines = ["struct Parameters {", *indent(members), "};", f"using Primitive = {primitive};"]
        self._parts.append((lines, None))

    @contextmanager
    def function(self, head: str) -> Iterator[Printer]:
        out = Printer(self._arrays, self._stage.task)
        yield out
        body = [*self._arrays.take_declarations(), *out.lines]
        opening = f"static MPK_INLINE {head}(Worker& w, Addresses addresses, int task) {{"
        self._parts.append(([opening, *indent(body), "}"], out))

    @contextmanager
    def task(self, awaits_itself: bool = False) -> Iterator[Printer]:
        """The function that runs a task. A worker's first awaits the counters, and its last raises one.

        One that `awaits_itself` calls `await_inputs` once, after whatever it can do without them.
        """
        stage, counters = self._stage, self.memory.counters
        if awaits_itself:
            with self.function("void await_inputs") as out:
                self._await_counters(out)
        has_counters = (self._awaited and not awaits_itself) or stage in counters
        with self.function("void compute" if has_counters else "void run") as out:
            yield out
        if not has_counters:
            return
        with self.function("void run") as out:
            if not awaits_itself:
                self._await_counters(out)
            out.add("compute(w, addresses, task);")
            if stage in counters:
                with self.naming_arrays_anew(out):
                    counter = out.arrays.name(counters[stage])
                    out.add(f"if (task >= {stage.tasks - stage.workers}) w.raise({counter});")

    def _await_counters(self, out: Printer) -> None:
        if self._awaited:
            with out.block(f"if (task < {self._stage.workers}) {{"):
                for turn, producer in enumerate(self._awaited):
                    counter = out.arrays.name(self.memory.counters[producer])
                    out.add(f"w.await({counter}, {producer.workers}, {turn});")
                out.add("w.sync();")

    @property
    def prologue_reads_only_arguments(self) -> bool:
        accesses = loads(*(expr for phases in self._steps.values() for p in phases for expr in p.exprs))
        return all(isinstance(access.attr, Input | Local) for access in accesses)

    @contextmanager
    def naming_arrays_anew(self, out: Printer) -> Iterator[None]:
        """A block that finds its own arrays, so that no register holds their addresses until then."""
        out.lines[:0] = self._arrays.take_declarations()
        with out.block("{", sealed=True):
            yield
            out.lines[:0] = self._arrays.take_declarations()

    def prologue(
        self, out: Printer, wanted: Callable[[int], bool] = lambda _: True, meanwhile: str = ""
    ) -> None:
        """Its wanted steps, with a barrier after each that something follows.

        The statement `meanwhile` runs while the first loads travel.
        """
        steps = [step for step in self._steps if wanted(step)]
        for step in steps:
            print_step(out, self._steps[step], self.target, meanwhile * (step == steps[0]))
            if self._stage.call or step < steps[-1]:
                out.add("w.sync();")
            if step == 0:
                out.add("w.mark(kReceived);")

    def prologue_registers(self) -> int:
        """The most that any of its steps needs for its loads in flight."""
        loops = (plan_loops(phases, self.target) for phases in self._steps.values())
        return max((sum(loop.registers for loop in step) for step in loops), default=0)

    def epilogue(self, out: Printer, is_first: str = "true") -> None:
        """Its first run begins with the late steps of the prologue."""
        out.add("w.mark(kStreamed);")
        if self._late:
            with out.block(f"if ({is_first}) {{", sealed=True):
                for phases in self._late:
                    print_step(out, phases, self.target)
                    out.add("w.sync();")
        print_step(out, self._stage.epilogue, self.target)

    def decoder(self, name: str, stream: Stream) -> None:
        """A function from a stored element to its number."""
        out = Printer(self._arrays, self._stage.task)
        out.expect(stream.decode)
        out.add(f"return {out.value(stream.decode)};")
        head = f"static MPK_INLINE float {name}({C_NAMES[compute_type(stream.dtype)]} element, int part) {{"
        self._parts.append(([head, *indent(out.lines), "}"], out))

    def addresses(
        self,
        name: str,
        raws: Sequence[Expr],
        parameters: str,
        vars: Sequence[Var],
        of_tile: tuple[str, Sequence[Var]] | None = None,
    ) -> None:
        """A function that gives a lambda from a place in a tile to its address.

        With `of_tile`, that comes from a lambda with those parameters, which does what the whole tile shares.
        The primitive must then call `await_streams` itself.
        """
        with self.function(f"auto {name}") as out, ExitStack() as lambdas:
            if not of_tile:
                self.await_streams(out, raws)
            out.expect(*raws)
            for own_parameters, own_vars in filter(None, (of_tile, (parameters, vars))):
                lambdas.enter_context(
                    out.block(f"return [=](Worker& w, {own_parameters}) {{", "};", own_vars)
                )
            for branch, raw in enumerate(raws):
                place = out.place(raw)
                condition = f"if (branch == {branch}) " * (branch + 1 < len(raws))
                out.add(f"{condition}return {place.name}.data + ({out.index(place.at)});")

    def await_streams(self, out: Printer, raws: Sequence[Expr]) -> None:
        """Loaders run ahead of their task's own waits."""
        assert self._stage.call is not None
        buffers = {raw.attr for own in self._stage.call.streams.values() for raw in own if raw in raws}
        for producer in (
            stage for stage in self._awaited if not buffers.isdisjoint(write.buffer for write in stage.writes)
        ):
            counter = out.arrays.name(self.memory.counters[producer])
            out.add(f"w.await_to_stream({counter}, {producer.workers});")

    def _readable(self) -> list[str]:
        named = [line for lines, out in self._parts for line in (out.renamed(lines) if out else lines)]
        return [*self._arrays.legend(), *named]


@runtime_checkable
class Printable(Protocol):
    """What every `Call` provides to the emitter."""

    def emit(self, routine: RoutinePrinter) -> None: ...


def _code(stream: Stream) -> str:
    kind, parts, flip, offset, is_swapped = stream.code
    details = (
        f", /*parts=*/{parts}, /*flip=*/{flip}, /*offset=*/{offset}, /*swapped=*/{_constant(is_swapped)}"
    )
    return f"Code<{C_NAMES[stream.dtype]}, Coding::k{kind}{details * (kind == 'Integer' or parts > 1)}>"


def _constant(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
