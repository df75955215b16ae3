"""Speculative decoding: guess a tree of tokens, check it in one step, and keep the path that was right.

The model chooses a token after every node, exactly as plain decoding would at that position, and a guess
counts only if it equals that choice. So guesses change the speed, and never the text.

Nothing in the cache is moved. Where the right path leaves the tree's first branch, its tokens lie in the
wrong slots, so they are fed again: at the top of the next tree, or before the next plain step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.models import Cache, Decoder

from .bans import banned_in_tree
from .checks import is_number
from .drafting import ask, draft_function, look_up
from .sampling import Controls
from .step import Layout, Weights, on_engine, require_tree, split_pages, step_function
from .trees import MAX_TREE_SIZE, Tree, confirmed_path, depths_of, graft

DEFAULT_TREE_SIZE = 8
NOTHING = -2  # fills the rest of a step's row of new tokens


@dataclass(frozen=True)
class Speculation:
    draft: Decoder | None  # without one, guesses are looked up in the text
    tree_size: int
    guess_cost: float | None  # of a guessing step in plain steps, if the caller gave it

    @property
    def always_guesses(self) -> bool:
        return self.guess_cost is not None and self.guess_cost <= 1

    @staticmethod
    def of(
        model: Any, speculate: str | None, draft: Decoder | None, size: int | None, cost: float | None
    ) -> Speculation | None:
        """What generate's options ask for, if they suit the model."""
        require_options(speculate, draft is not None, size, cost)
        if speculate is None and draft is None:
            return None
        size = DEFAULT_TREE_SIZE if size is None else int(size)
        require_tree(model, size)
        if draft is not None:
            _require_same_tokens(model, draft)
            if draft.devices not in (1, model.devices):
                raise ValueError(
                    f"The draft model is on {draft.devices} devices, and the model on {model.devices}: "
                    "load the draft on one, or on as many."
                )
            if draft.config.is_recurrent:
                raise ValueError(
                    "A draft model with recurrent layers is not supported, since its state cannot take back "
                    "a wrong guess: use one with attention alone."
                )
        return Speculation(draft, size, None if cost is None else float(cost))


def require_options(speculate: str | None, has_draft: bool, size: int | None, cost: float | None) -> None:
    if speculate not in (None, "lookup"):
        raise ValueError(f"The only way to speculate without a draft model is 'lookup', not {speculate!r}.")
    if speculate and has_draft:
        raise ValueError("Speculation by lookup and by a draft model cannot be combined: choose one.")
    if size is not None and not (speculate or has_draft):
        raise ValueError("A tree size needs speculation: ask for lookup, or give a draft model.")
    if size is not None and not (isinstance(size, Integral) and 2 <= size <= MAX_TREE_SIZE):
        raise ValueError(f"The tree size must be a whole number from 2 to {MAX_TREE_SIZE}, not {size!r}.")
    if cost is not None and not (speculate or has_draft):
        raise ValueError("A guess cost needs speculation: ask for lookup, or give a draft model.")
    if cost is not None and not (is_number(Real, cost) and 0 <= cost < math.inf):
        raise ValueError(f"The guess cost must be a finite number, 0 or more, not {cost!r}.")


def _require_same_tokens(model: Decoder, draft: Decoder) -> None:
    if not isinstance(draft, Decoder):
        raise TypeError(f"The draft must be a model from jax_mpk.load, not {type(draft).__name__}.")
    # Models of one family may pad their vocabularies to different sizes, so the tokenizers decide.
    if model.tokenizer is not None and draft.tokenizer is not None:
        same = model.tokenizer.vocabulary == draft.tokenizer.vocabulary
    else:
        same = model.config.vocabulary == draft.config.vocabulary
    if not same:
        raise ValueError("The draft model has a different vocabulary: use one with the model's tokenizer.")


class Progress(NamedTuple):
    text: Any  # [capacity]: the prompt and what has been accepted, then junk
    length: Any
    cached: Any  # how many tokens lie in their own slots of the model's cache
    limit: Any  # the length at which steps stop adding tokens; a whole tree must fit after it


def speculation_function(
    model: Decoder, structures: list[Any], engine: str, size: int, width: int, fallback: bool = False
) -> Callable[[int], Callable[..., Any]]:
    """For a number of steps, a chunk that takes a list of weights and a list of pools, one for each model.

    It gives the pools and the Progress, and each step's new tokens [steps, size].
    """
    verify = on_engine(engine, verify_function(structures[0]), fallback)
    draft = on_engine(engine, draft_function(structures[-1]), fallback)

    def speculate(
        steps: int,
        weights: list[Weights],
        pools: list[Cache],
        progress: Progress,
        table: jax.Array,
        controls: Controls,
    ) -> Any:
        pages, window_pages = split_pages(table, width)

        def draft_step(pool: Cache, pair: jax.Array, position: jax.Array) -> Any:
            return draft(weights[1], pool, pair, position, controls, pages)

        def advance(state: tuple[list[Cache], Progress], _: None) -> tuple[Any, jax.Array]:
            (pool, *drafts), progress = state
            if drafts:
                guesses, drafts[0] = ask(draft_step, drafts[0], progress.text, progress.length, size)
            else:
                guesses = look_up(progress.text, progress.length, size)
            banned = banned_in_tree(model, progress.text, progress.length, guesses, controls.prompt_lengths)
            if (
                banned is not None and len(banned) > 1
            ):  # the guesses will follow the tokens that are fed again
                banned = banned[jnp.maximum(jnp.arange(size) - (progress.length - 1 - progress.cached), 0)]
            own = controls._replace(banned=banned)
            pool, progress, new = verify(weights[0], pool, progress, own, guesses, pages, window_pages)
            return ([pool, *drafts], progress), new

        return jax.lax.scan(advance, (pools, progress), length=steps)

    return lambda steps: functools.partial(speculate, steps)


def verify_function(structure: Any) -> Callable[..., tuple[Cache, Progress, jax.Array]]:
    """For a flattened model: checks a tree of guesses, and gives the tokens that it adds to the text.

    Accepting is part of the step, since under XLA each small piece of it would be a launch. Lookup is not:
    it would nearly double the kernel's compile time.
    """
    step = step_function(structure)

    def verify_step(
        weights: Weights,
        cache: Cache,
        progress: Progress,
        controls: Controls,
        guesses: Tree,
        pages: Any = None,
        window_pages: Any = None,
    ) -> tuple[Cache, Progress, jax.Array]:
        text, length, cached, _ = progress
        root = length - 1 - cached
        tree = graft(jax.lax.dynamic_slice_in_dim(text, cached, len(guesses.tokens)), root, guesses)
        layout = Layout(tree.ancestors[None, :, None], pages, window_pages)
        cache, (chosen,), _ = step(weights, cache, tree.tokens[None], cached[None], controls, layout)
        return cache, *_accept(progress, chosen, tree.ancestors, confirmed_path(tree, chosen, root))

    return verify_step


def _accept(
    progress: Progress, chosen: jax.Array, ancestors: jax.Array, path: jax.Array
) -> tuple[Progress, jax.Array]:
    """Appends the model's choice after each node of the path, from the text's last token on."""
    text, length, cached, limit = progress
    nodes = jnp.arange(len(chosen), dtype=jnp.int32)
    places = cached + depths_of(ancestors) + 1 - length
    is_at = ((path >> nodes) & 1 == 1) & (places == nodes[:, None]) & (length + places < limit)
    new = jnp.where(is_at, chosen, NOTHING).max(-1)
    grown = length + (new != NOTHING).sum(dtype=jnp.int32)
    in_place = jax.lax.population_count(path & ~(path + 1))  # the path's unbroken run of nodes from 0
    text = jax.lax.dynamic_update_slice_in_dim(text, new, length, 0)
    return Progress(text, grown, jnp.minimum(cached + in_place, grown - 1), limit), new
