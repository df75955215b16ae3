"""A step as a function of a flat list of arrays, which knows the arguments that its results replace."""

import functools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

import jax_mpk
from jax_mpk.api.jaxprs import evaluate
from jax_mpk.api.nnx_state import has_objects
from jax_mpk.api.tracing import Structure, trace
from jax_mpk.compiler.importer.compat import open_jaxpr

ENGINES = ("mpk", "xla")

Pairs = dict[int, int]  # from a result's position to that of the argument which it replaces


class FlatStep:
    """`fn`, traced once for both engines. Arrays may be given as `jax.ShapeDtypeStruct`.

    Attributes:
        arrays: The large arrays that `fn` closes over, then those among its arguments.
        names: Of the results.
        computed: The results that are not just arguments.
        carried: The results that replace donated arguments.
        replaced: Those, and others that have the shape and type of an argument.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        donate_argnums: int | Sequence[int] = (),
        fallback: bool = False,
        target: jax_mpk.Target | None = None,
    ) -> None:
        kwargs, numbers = kwargs or {}, _argument_numbers(donate_argnums, len(args))
        self.jaxpr, self.arrays, self._out_tree = trace(fn, *args, **kwargs)
        self._fallback, self._target = fallback, target
        jaxpr = open_jaxpr(self.jaxpr)[0]
        positions = {id(var): at for at, var in enumerate(jaxpr.invars)}
        passed = {at: positions[id(var)] for at, var in enumerate(jaxpr.outvars) if id(var) in positions}
        self.computed = [at for at in range(len(jaxpr.outvars)) if at not in passed]

        if not has_objects((args, kwargs)):
            self.names = _names(self._out_tree)
            donated = self._positions_of(args, kwargs, numbers)
            pairs = self._paired_by_structure([(args[number], at) for number, at in donated.items()])
            given = [at for each in donated.values() for at in each]
        else:  # NNX objects are traced as one graph, in an order of its own
            self.names = [f"result or update {at}" for at in range(len(jaxpr.outvars))]
            leaves = {id(leaf) for number in numbers for leaf in jax.tree.leaves(args[number])}
            pairs, given = {}, [at for at, array in enumerate(self.arrays) if id(array) in leaves]
        pairs = self._paired_in_order(pairs, set(given) - set(passed.values()))
        self.carried = {result: at for result, at in pairs.items() if passed.get(result) != at}
        self.replaced = self._paired_in_order(self.carried, range(len(self.arrays)))

    def function(self, engine: str) -> Callable[..., list[Any]]:
        """From `arrays` to the results, under "mpk" or "xla"."""
        return self._kernel if engine == "mpk" else self._plain

    def _plain(self, *arrays: Any) -> list[Any]:
        return evaluate(self.jaxpr, arrays)

    @functools.cached_property
    def _kernel(self) -> Callable[..., list[Any]]:
        return jax_mpk.megakernel(self._plain, fallback=self._fallback, target=self._target)

    def _positions_of(self, args: Sequence[Any], kwargs: Any, numbers: list[int]) -> dict[int, range]:
        counts = [len(Structure.split(tree)[1]) for tree in (*args, kwargs)]
        starts = {number: len(self.arrays) - sum(counts[number:]) for number in numbers}
        return {number: range(start, start + counts[number]) for number, start in starts.items()}

    def _paired_by_structure(self, donated: Sequence[tuple[Any, range]]) -> Pairs:
        """Finds each argument whole among the results, so that a cache's cursor is not taken for a token."""
        pairs: Pairs = {}
        # The largest first, since a small argument may look like a part of a large one.
        for tree, positions in sorted(donated, key=lambda each: -len(each[1])):
            wanted, types = jax.tree.structure(tree), [_type(self.jaxpr.in_avals[at]) for at in positions]
            for structure, results in _subtrees(self._out_tree):
                if structure != wanted or not pairs.keys().isdisjoint(results):
                    continue
                if types == [_type(self.jaxpr.out_avals[at]) for at in results]:
                    pairs |= zip(results, positions, strict=True)
                    break
        return pairs

    def _paired_in_order(self, pairs: Pairs, arguments: Iterable[int]) -> Pairs:
        """Adds to `pairs` as `jit` matches donated buffers: by shape and type, in order."""
        free: defaultdict[Any, deque[int]] = defaultdict(deque)
        for at in sorted(set(arguments) - set(pairs.values())):
            free[_type(self.jaxpr.in_avals[at])].append(at)
        pairs = dict(pairs)
        for result in self.computed:
            if result not in pairs and (alike := free[_type(self.jaxpr.out_avals[result])]):
                pairs[result] = alike.popleft()
        return pairs


def _argument_numbers(donate_argnums: int | Sequence[int], count: int) -> list[int]:
    given = donate_argnums if isinstance(donate_argnums, Iterable) else [donate_argnums]
    numbers = list(map(operator.index, given))
    if not all(-count <= number < count for number in numbers):
        raise ValueError(f"donate_argnums is {donate_argnums}, but there are {count} positional arguments.")
    return [number % count for number in numbers]


def _type(aval: Any) -> tuple[Any, ...]:
    return aval.shape, aval.dtype


def _subtrees(tree: Structure) -> Iterator[tuple[Any, range]]:
    """The structure of each part of a tree, outermost first, with the positions of its arrays."""
    statics = [position for position, _ in tree.statics]
    pending = deque([(tree.treedef, 0)])
    while pending:
        structure, leaf = pending.popleft()
        ends = leaf, leaf + structure.num_leaves
        yield structure, range(*(end - sum(position < end for position in statics) for end in ends))
        for child in structure.children():
            pending.append((child, leaf))
            leaf += child.num_leaves


def _names(tree: Structure) -> list[str]:
    marker = object()
    marked = tree.unflatten([marker] * (tree.treedef.num_leaves - len(tree.statics)))
    paths = (path for path, leaf in jax.tree.leaves_with_path(marked) if leaf is marker)
    return [f"result{jax.tree_util.keystr(path)}" for path in paths]
