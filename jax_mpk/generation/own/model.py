"""`StepModel`: to the engine, a model whose whole cache is recurrent state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_mpk.models import Span, Tokenizer
from jax_mpk.models.caches import State

from ..checks import checked_tokens, positive
from .contract import CONTRACT, CacheLeaf, FlatStep, leaves_by_path


class Static(NamedTuple):
    step: FlatStep
    context: int
    chunks: bool
    vocabulary: int
    tokenizer: Tokenizer | None
    stop_tokens: tuple[int, ...]
    cursors: tuple[int, ...] = ()  # leaves of the cache that each step sets to its position, to go back


@jax.tree_util.register_pytree_node_class
class StepModel:
    """Any step with its own cache, for `Engine`, `generate` and `create_app`. Its leaves are the weights.

    Args:
        step: `step(weights, cache, tokens, positions) -> (logits, cache)` for one sequence. Tokens and
            positions are [1, T], and logits [1, T, vocabulary]. `jax_mpk.convert` makes one of a module.
        weights: any pytree of arrays, on any devices.
        cache: any pytree of arrays, as it is before the first token. Each request gets a copy.
        context: the most tokens that the cache holds.
        chunks: whether the step takes several tokens at once. If not, T is always 1.
        tokenizer: from `tokenizers` or transformers, with any chat template.
        stop_tokens: the ids that end a text. By default the tokenizer's end token, if it names one.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        weights: Any,
        cache: Any,
        *,
        context: int,
        chunks: bool = True,
        tokenizer: Any = None,
        stop_tokens: Iterable[int] = (),
    ) -> None:
        if not callable(step):
            raise TypeError(f"Expected a function {CONTRACT}, not {type(step).__name__}.")
        leaves, tree = jax.tree.flatten(weights)
        self._leaves = [_as_array(path, leaf) for path, leaf in leaves_by_path(weights)]
        meshes = (
            own.mesh for leaf in leaves if isinstance(own := getattr(leaf, "sharding", None), NamedSharding)
        )
        flat = FlatStep(
            step,
            tree,
            tuple(jax.ShapeDtypeStruct(leaf.shape, jax.typeof(leaf).dtype) for leaf in self._leaves),
            jax.tree.structure(cache),
            tuple(CacheLeaf.of(*each) for each in leaves_by_path(cache)),
            next((mesh.abstract_mesh for mesh in meshes), jax.sharding.get_abstract_mesh()),
        )
        context, vocabulary = positive("context", context), flat.vocabulary()
        if context > (room := flat.room) + 1:  # a text's last token is never fed
            raise ValueError(
                f"context is {context:,}, but the step indexes an array of {room:,} by the token's position: "
                "give it a larger cache, or a smaller context."
            )
        if chunks and context > 1:
            flat.vocabulary(min(4, context))
        tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
        stops = checked_tokens(stop_tokens, vocabulary)
        if not stops and tokenizer and tokenizer.end_token in range(vocabulary):
            stops = [tokenizer.end_token]
        self.static = Static(flat, context, bool(chunks), vocabulary, tokenizer, tuple(stops))

    def tree_flatten(self) -> tuple[Sequence[Any], Static]:
        return self._leaves, self.static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Iterable[Any]) -> StepModel:
        model = object.__new__(cls)
        model.static, model._leaves = static, list(leaves)
        return model

    @property
    def weights(self) -> Any:
        return self.static.step.weight_tree.unflatten(self._leaves)

    @property
    def vocabulary(self) -> int:
        return self.static.vocabulary

    @property
    def context(self) -> int:
        return self.static.context

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.static.tokenizer

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.static.stop_tokens

    def empty_cache(self, rows: int, page_size: int = 0, /) -> list[State]:
        return [
            State([jnp.broadcast_to(leaf.empty(), (rows, *leaf.shape)) for leaf in self.static.step.cache])
        ]

    def forward(self, tokens: jax.Array, span: Span, cache: Any, /) -> tuple[jax.Array, list[State]]:
        """Each row's tokens must follow each other."""
        given = cache[0].inputs, tokens, span.positions
        if len(tokens) == 1:  # XLA runs a plain update faster than the scatter that vmap makes of it
            returned = self._one_row(*jax.tree.map(lambda rows: rows[0], given))
            logits, leaves = jax.tree.map(lambda row: row[None], returned)
        else:
            logits, leaves = jax.vmap(self._one_row)(*given)
        return logits, [State(leaves)]

    def _one_row(
        self, cache: list[Any], tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, list[Any]]:
        step, cache = self.static.step, list(cache)
        for at in self.static.cursors:
            cache[at] = step.cache[at].empty() + positions[0].astype(step.cache[at].dtype)
        if self.static.chunks or len(tokens) == 1:
            return step(self._leaves, cache, tokens, positions)
        cache, logits = jax.lax.scan(
            lambda cache, fed: step(self._leaves, cache, *fed)[::-1],
            cache,
            (tokens[:, None], positions[:, None]),
        )
        return logits[:, 0], cache


def _as_array(path: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    if not isinstance(leaf, np.ndarray | np.generic | int | float):
        raise TypeError(f"The weights must hold only arrays, but weights{path} is a {type(leaf).__name__}.")
    return jnp.array(leaf)
