"""A whole step: its blocks, and how it runs over layers and over rows."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.architectures.architecture import Random, lookup_table, matrix, stacked_layers
from benchmarks.decoder.draws import Arrays
from benchmarks.runner import Case

from .attention import Attention
from .block import Block, at_index, reshaped
from .choices import Choices
from .linear import ADAPTERS
from .matrix_memory import MatrixMemory
from .mlp import Experts, Mlp
from .norms import KINDS, norm, norm_weights
from .vector_memory import VectorMemory

MOST_BYTES = 1.5e9
_MOST_STATE_BYTES = 0.4e9  # the check reads all of it on the host, several times
# The sizes that are halved in turn until the state fits, and then until all does, each with its least.
_STATE_SIZES = {"slots": 128, "state.heads": 8, "layers": 2}
_SIZES = {"layers": 2, "experts": 4, "expert.width": 256, "mlp.width": 2048, "vocabulary": 8000, "width": 512}
_MIXERS = {"attention": Attention, "matrix": MatrixMemory, "vector": VectorMemory}
_SHARED_INPUTS = ("position",)


class GeneratedStep:
    """`step(weights, state, inputs)` gives logits or activations, and the next state."""

    def __init__(self, pick: Choices) -> None:
        self.choices = pick
        self.batch = pick.size("batch", 1, 8, 32, tiny=(1, 3, 8))
        self._layers = pick.size("layers", 2, 3, 4, tiny=(2,))
        self._width = width = pick.size(
            "width", 768, 1000, 1024, 1600, 2048, 2048, 2560, 2880, 4096, tiny=(40, 64)
        )
        self._stacking = pick(
            "stacking", "list", "list", "list", "scan", "scan", "scan_carry", "set", "restack"
        )
        self._is_vmapped = pick.flag("vmap", 4)
        self._has_beams = self.batch > 1 and pick.flag("beams", 8)
        self._precision = pick("float32", *["none"] * 5, "residual", "residual", "activations")
        self._norm = pick("norm", *KINDS)
        self._placing = pick("norm.place", "before", "before", "before", "after", "both", "parallel")
        self._head = pick("head", "none", "none", "tied", "untied")
        if self._head != "none":
            self._vocabulary = pick.size("vocabulary", 32_000, 32_001, 50_257, 65_536, tiny=(301,))
        mixers = pick(
            "mixer",
            *["attention"] * 5,
            "matrix",
            "matrix",
            "vector",
            "vector",
            "matrix+attention",
            "vector+attention",
        )
        self._blocks: list[Block] = [_MIXERS[name](pick, width) for name in mixers.split("+")]
        self._blocks.append(Experts(pick, width, self.batch) if pick.flag("mixture", 4) else Mlp(pick, width))

    def arguments(self) -> tuple[Arrays, Any, Arrays]:
        """Large arrays are `Random`, and the others NumPy's."""
        own = [norm_weights(self._norm, self._width)] * (1 + (self._placing == "both"))
        layer = [{"block": block.weights, "norms": own} for block in self._blocks]
        weights = {"layers": self._each_layer(layer), "norm": own[0]}
        if self._head == "tied":
            weights["embedding"] = matrix(self._vocabulary, self._width, inputs=self._width)
        elif self._head == "untied":
            weights["embedding"] = lookup_table(self._vocabulary, self._width)
            weights["head"] = matrix(self._width, self._vocabulary)
        return weights, self._state(self.batch), self._inputs()

    def _each_layer(self, layer: Any) -> Any:
        return [layer] * self._layers if self._stacking == "list" else stacked_layers(layer, self._layers)

    def _state(self, batch: int) -> Any:
        state = self._each_layer([block.state(1 if self._is_vmapped else batch) for block in self._blocks])
        return reshaped(state, lambda shape: (batch, *shape)) if self._is_vmapped else state

    def _inputs(self) -> Arrays:
        generator, rows = np.random.default_rng(0), np.arange(self.batch, dtype=np.int32)
        inputs: Arrays = {"adapter": rows % ADAPTERS, "parent": rows // 2}
        if self._head == "none":
            inputs["x"] = Random((self.batch, self._width))
        else:
            inputs["token"] = generator.integers(0, self._vocabulary, self.batch, np.int32)
        for block in self._blocks:
            if isinstance(block, Attention):  # nearly full, as the estimate takes it to be
                slots = block.cache.capacity
                inputs |= {"position": np.int32(slots - 3), "positions": slots - 3 - rows % 5}
                inputs["is_text"] = np.arange(slots) >= rows[:, None] % 7
            elif isinstance(block, Experts):
                inputs["preference"] = np.float32([2 * generator.permutation(block.count) for _ in rows])
        return inputs

    def step(self, weights: Arrays, state: Any, inputs: Arrays) -> tuple[Array, Any]:
        y, state = (self._for_each_row if self._is_vmapped else self._forward)(weights, state, inputs)
        if self._has_beams:
            state = jax.tree.map(
                lambda array, one, two: jnp.take(array, inputs["parent"], _differing_axis(one, two)),
                state,
                self._state(1),
                self._state(2),
            )
        return y, state

    def _for_each_row(self, weights: Arrays, state: Any, inputs: Arrays) -> tuple[Array, Any]:
        shared = {name: inputs[name] for name in _SHARED_INPUTS if name in inputs}
        own = {name: array[:, None] for name, array in inputs.items() if name not in shared}
        y, state = jax.vmap(lambda state, own: self._forward(weights, state, own | shared))(state, own)
        return y[:, 0], state

    def _forward(self, weights: Arrays, state: Any, inputs: Arrays) -> tuple[Array, Any]:
        x = inputs["x"] if self._head == "none" else weights["embedding"][inputs["token"]]
        x, state = self._all_layers(
            weights["layers"], state, x if self._precision == "none" else x.astype(jnp.float32), inputs
        )
        x = self._narrowed(norm(self._norm, weights["norm"], x))
        return x if self._head == "none" else x @ weights.get("head", weights["embedding"].T), state

    def _all_layers(self, weights: Any, state: Any, x: Array, inputs: Arrays) -> tuple[Array, Any]:
        def in_place(both: tuple[Array, Any], layer: tuple[Any, Any]) -> tuple[tuple[Array, Any], None]:
            (x, state), (weights, depth) = both, layer
            x, new = self._layer(weights, at_index(state, depth), x, inputs)
            return (x, jax.tree.map(lambda whole, part: whole.at[depth].set(part), state, new)), None

        if self._stacking == "scan":
            return lax.scan(lambda x, layer: self._layer(*layer, x, inputs), x, (weights, state))
        if self._stacking == "scan_carry":
            return lax.scan(in_place, (x, state), (weights, jnp.arange(self._layers)))[0]
        updated = []
        for depth in range(self._layers):
            if self._stacking == "set":
                (x, state), _ = in_place((x, state), (at_index(weights, depth), depth))
            else:
                layer = [
                    each[depth] if self._stacking == "list" else at_index(each, depth)
                    for each in (weights, state)
                ]
                x, new = self._layer(*layer, x, inputs)
                updated.append(new)
        if self._stacking == "restack":
            return x, jax.tree.map(lambda *layers: jnp.stack(layers), *updated)
        return x, updated or state

    def _layer(
        self, weights: list[Arrays], state: list[Arrays], x: Array, inputs: Arrays
    ) -> tuple[Array, Any]:
        first, updated = x, []
        for block, own, held in zip(self._blocks, weights, state, strict=True):
            h = first if self._placing == "parallel" else x
            h = h if self._placing == "after" else norm(self._norm, own["norms"][0], h)
            y, held = block(own["block"], held, self._narrowed(h), inputs)
            x = x + (norm(self._norm, own["norms"][1], y) if self._placing == "both" else y)
            x = norm(self._norm, own["norms"][0], x) if self._placing == "after" else x
            updated.append(held)
        return x, updated

    def _narrowed(self, x: Array) -> Array:
        return x.astype(jnp.bfloat16) if self._precision == "residual" else x


def _differing_axis(one: Random, two: Random) -> int:
    return int(np.flatnonzero(np.subtract(one.shape, two.shape))[0])


def bytes_in(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(tree))


def generate(text: str, is_tiny: bool = False) -> GeneratedStep:
    """`text` is a seed, and then any draws to force: "17" or "17,batch=8,stacking=list"."""
    seed, *changes = text.split(",")
    if not seed.isdecimal() or not all(change.count("=") == 1 for change in changes):
        raise ValueError(f"a step is SEED[,NAME=VALUE]..., not {text!r}")
    forced: dict[str, str] = dict(change.split("=") for change in changes)
    step = _fitted(int(seed), forced, is_tiny)
    if unused := forced.keys() - step.choices.made.keys():
        raise ValueError(
            f"step {text} draws no {', '.join(sorted(unused))}, but {', '.join(step.choices.made)}"
        )
    return step


def _fitted(seed: int, forced: Mapping[str, str], is_tiny: bool) -> GeneratedStep:
    halved: dict[str, str] = {}
    while True:
        step = GeneratedStep(Choices(seed, {**halved, **forced}, is_tiny))
        arguments, made = step.arguments(), step.choices.made
        sizes = _STATE_SIZES if bytes_in(arguments[1]) > _MOST_STATE_BYTES else {}
        sizes = sizes | (_SIZES if bytes_in(arguments) > MOST_BYTES else {})
        name = next((n for n, least in sizes.items() if made.get(n, 0) > least and n not in forced), None)
        if name is None:
            return step
        halved[name] = str(max(sizes[name], made[name] // 2))


def case_of(text: str, is_tiny: bool = False) -> Case:
    step = generate(text, is_tiny)
    return Case(
        step.step, step.arguments(), donate_argnums=1, facts={"batch": step.batch, "draws": str(step.choices)}
    )
