"""The CUDA exchange itself, with the ranks side by side on one GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from meshes import (
    CACHE_SPECS,
    WEIGHT_SPECS,
    decode,
    decoder_arguments,
    mesh_of,
    mixed,
    mixing,
    mixing_states,
    on_each_rank,
)
from support.comparison import assert_correct, in_float32
from test_collectives import every_collective, integers

from benchmarks.shared_card import SharedCard, jaxpr_of_a_rank, on_axis

pytestmark = pytest.mark.gpu


def card_for(step, ranks, *args):
    return SharedCard(jaxpr_of_a_rank(on_axis(step, "r", ranks), *args), ranks)


def outputs(run):
    assert run.error == ""
    return [np.stack(each) for each in zip(*run.outputs, strict=True)]


@functools.cache
def mixing_card(ranks):
    return card_for(mixing, ranks, mixing_states(ranks)[0])


def mix(ranks, steps, **options):
    return mixing_card(ranks).run(mixing_states(ranks)[:, None], steps, carried={0: 0}, **options)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_collective(ranks):
    def step(x):
        return *every_collective("r", ranks)(x[:216].reshape(9, 24)), lax.psum(x, "r")

    x = integers(ranks, 300_007)
    ours = outputs(card_for(step, ranks, x[0]).run(x[:, None]))
    for got, wanted in zip(ours, on_each_rank(step, mesh_of(ranks))(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("ranks", "dtype"), [(2, jnp.bfloat16), (4, jnp.float32)])
def test_a_decoder_matches_xla_and_all_ranks_hold_the_same_bits(ranks, dtype):
    def shards(spec, array):
        return np.stack(np.split(array, ranks, spec.index("r")) if spec else [array] * ranks)

    def step(weights, cache, position):
        logits, cache = decode(weights, cache, position * 37, position)
        return logits, cache, position + 1

    def looped(weights, cache, position):
        first = step(weights, cache, position)
        return lax.fori_loop(1, 20, lambda _, last: step(weights, *last[1:]), first)

    args = (
        *jax.tree.map(shards, (WEIGHT_SPECS, CACHE_SPECS), decoder_arguments(dtype)),
        np.zeros(ranks, np.int32),
    )
    each = [jax.tree.map(lambda x, rank=rank: x[rank], args) for rank in range(ranks)]
    card, flat = card_for(step, ranks, *each[0]), list(map(jax.tree.leaves, each))
    carried = {output: len(flat[0]) - 6 + output for output in range(1, 6)}
    ours, skewed = (outputs(card.run(flat, 20, carried, chaos_seed=seed)) for seed in (0, 7))
    xla, wide = (jax.tree.leaves(on_each_rank(looped, mesh_of(ranks))(*x)) for x in (args, in_float32(args)))
    assert_correct(ours, xla, wide)
    assert len({logits.tobytes() for logits in (*ours[0], *skewed[0])}) == 1


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("chaos_seed", [0, 5])
def test_mailboxes_last_from_step_to_step_and_from_run_to_run(ranks, chaos_seed):
    for steps in (1, 301):
        np.testing.assert_array_equal(
            *outputs(mix(ranks, steps, chaos_seed=chaos_seed)), mixed(mixing_states(ranks), steps)
        )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_100000_steps_keep_every_bit(ranks):
    """The integers are checked against the host. The floats' bits must be the same in each step and rank."""

    def step(state, first, last, x, matrix):
        bits = lax.bitcast_convert_type(
            lax.psum(jnp.tanh(lax.psum(x @ matrix, "r")) @ matrix, "r"), jnp.uint32
        )
        return mixing(state), jnp.minimum(first, bits), jnp.maximum(last, bits)

    rng, states, zeros = np.random.default_rng(0), mixing_states(ranks), np.zeros(512, np.uint32)
    args = [
        [state, ~zeros, zeros, *(rng.normal(size=s).astype(np.float32) / 16 for s in [512, (512, 512)])]
        for state in states
    ]
    state, lowest, highest = outputs(card_for(step, ranks, *args[0]).run(args, 100_000, {0: 0, 1: 1, 2: 2}))
    np.testing.assert_array_equal(state, mixed(states, 100_000))
    assert len({bits.tobytes() for bits in (*lowest, *highest)}) == 1


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_late_rank_is_waited_for_up_to_the_bound(ranks):
    pauses, expected = [0, 0.5, 0, 0][:ranks], mixed(mixing_states(ranks), 3)
    np.testing.assert_array_equal(*outputs(mix(ranks, 3, pauses=pauses)), expected)
    late = mix(ranks, 3, pauses=pauses, timeout_ms=150)
    assert re.search(r"rank 1 never reached stage \d+ \(exchange at .*meshes.py", late.error), late.error
    assert (np.array(late.outputs) == 0xFFFFFFFF).all()  # poisoned, the late rank's too
    np.testing.assert_array_equal(*outputs(mix(ranks, 3)), expected)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("launches", "error"), [(2, "rank 1 never reached"), (0, "GPU 1 never arrived")])
def test_a_dead_rank_ends_the_others_and_the_next_call_works(ranks, launches, error):
    outputs(mix(ranks, 1))
    assert error in mix(ranks, [50, launches, 50, 50][:ranks], timeout_ms=150).error
    np.testing.assert_array_equal(*outputs(mix(ranks, 3)), mixed(mixing_states(ranks), 3))
