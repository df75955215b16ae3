"""The parts of a speculative step that need no model."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_mpk.generation.speculation.budget import NodeBudget, share_rows
from jax_mpk.generation.speculation.proposers.base import Choices
from jax_mpk.generation.speculation.proposers.beam import beam_width, grow
from jax_mpk.generation.speculation.proposers.lookup import look_up
from jax_mpk.generation.speculation.replay import LookupReplay
from jax_mpk.generation.speculation.trees import Tree, ancestors_of, confirmed_path, graft, in_words


def test_lookup_offers_the_longest_match_and_its_rival():
    def guesses(*text):
        tree = jax.jit(look_up, static_argnums=2)(np.pad(text, (0, 24 - len(text))), len(text), 8)
        assert in_words(tree.ancestors)[:, 0].tolist() == [1, 3, 7, 15, 31, 63, 65, 193]
        return tree.tokens.tolist()

    assert guesses(1, 2, 3, 4, 5, 6, 7, 9, 2, 8, 9, 1, 2) == [2, 3, 4, 5, 6, 7, 8, 9]
    assert guesses(5, 1, 2, 1, 2, 1)[:6] == [1, 2, 1, 2, 1, 2]


def test_replay_counts_what_lookups_first_branch_gets_right():
    text = np.random.default_rng(0).choice(3, 200, p=[0.7, 0.2, 0.1])
    replay, length, guess = LookupReplay(5), 1, jax.jit(look_up, static_argnums=2)
    for known in range(4, 201, 3):
        for count in replay.since(text[:known].tolist(), known - 3):
            chain = guess(text, length, 8).tokens.tolist()[1:6]
            assert count == 1 + [*np.equal(chain, np.resize(text[length:], 5)), False].index(False)
            length += count
    assert length > 190


@pytest.mark.parametrize("size", [16, 64])
def test_the_confirmed_path_is_the_one_that_a_walk_finds(size):
    @jax.jit
    def confirmed(known, root, guesses, chosen, count):
        tree = graft(known, root, guesses)
        return tree, confirmed_path(tree, chosen, root, count)

    generator = np.random.default_rng(0)
    for root, _ in itertools.product(range(size), range(10)):
        parents = [int(generator.integers(max(node - 3, 0), node + 1)) for node in range(size - 1)]
        tokens = [
            0,
            *(parents[:node].count(parent) for node, parent in enumerate(parents)),
        ]  # siblings differ
        chosen, count = generator.integers(0, 2, size), generator.choice([size, root + 1, size - 3])
        drafted = Tree(np.array(tokens), ancestors_of(parents), np.zeros(size))
        tree, path = confirmed(np.full(size, 9), root, drafted, chosen, count)
        assert tree.tokens.tolist() == ([9] * root + tokens)[:size]

        walked = [0]
        for node, parent in enumerate(parents[: size - 1 - root], 1):
            if parent == walked[-1] and tokens[node] == chosen[root + parent]:
                walked.append(node)
        expected = [*range(root), *(root + node for node in walked)]
        assert np.flatnonzero(path).tolist() == [node for node in expected if node < count]


@pytest.mark.parametrize(("size", "depth"), [(2, 1), (8, 1), (16, 4), (64, 3)])
def test_a_grown_tree_has_the_likeliest_paths(size, depth):
    width, generator = beam_width(size, depth), np.random.default_rng(0)
    logprobs = np.sort(np.log(generator.dirichlet(np.full(width + 1, 0.5), (2, depth))), -1)[..., :0:-1]
    logprobs = np.maximum(logprobs, -12).astype(np.float32) - 1e-3
    choices = Choices(jnp.broadcast_to(jnp.arange(width), logprobs.shape), jnp.asarray(logprobs))

    def expand(state, beam, level):
        return state, Choices(*(array[:, level + 1, None] for array in choices))

    trees, _ = grow(
        jnp.int32([7, 9]), Choices(*(array[:, :1] for array in choices)), expand, None, depth, size
    )
    for row, (tokens, ancestors, gains) in enumerate(zip(*map(np.asarray, trees), strict=True)):

        def gain(path, row=row):
            return logprobs[row, range(len(path)), path].sum()

        levels = [
            sorted(itertools.product(range(width), repeat=n + 1), key=gain)[-width:] for n in range(depth)
        ]
        best = sorted(itertools.chain(*levels), key=gain, reverse=True)[: size - 1]
        paths = [tuple(tokens[own][1:]) for own in ancestors]
        assert tokens[0] == (7, 9)[row] and paths[0] == () and len(set(paths)) == size
        np.testing.assert_allclose(gains[1:], list(map(gain, best)), atol=1e-4)
        np.testing.assert_allclose(gains[1:], list(map(gain, paths[1:])), atol=1e-4)


def test_rows_go_to_the_likeliest_nodes_and_every_request_gets_one():
    gains = np.float32([[0, -1, -2, -3], [0, -9, -9, -9], [0, 0, 0, 0], [0, -0.1, -0.2, -0.3]])
    assert share_rows(gains, np.int32([4, 4, 0, 4]), 8).counts.tolist() == [3, 1, 0, 4]
    assert share_rows(gains, np.int32([4, 4, 4, 4]), 5).counts.tolist() == [1, 1, 2, 1]
    rows = share_rows(gains, np.int32([2, 1, 0, 3]), 8)
    assert rows.owners.tolist() == [0, 0, 1, 3, 3, 3, 4, 4] and rows.nodes[:6].tolist() == [0, 1, 0, 0, 1, 2]


def test_trees_shrink_with_the_batch_and_end_under_load():
    shapes = [NodeBudget(16, 128, 64).shape_for(batch) for batch in (1, 8, 16, 32, 64, 128)]
    assert shapes == [(16, 16), (16, 128), (12, 128), (6, 128), (4, 128), None]
    assert NodeBudget(16, 128, 64, is_even=True).shape_for(24) == (5, 120)
