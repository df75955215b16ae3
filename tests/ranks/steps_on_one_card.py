"""Ranks that share one GPU, for compute-sanitizer to watch."""

import numpy as np
from jax import lax

from benchmarks.shared_card import SharedCard, jaxpr_of_a_rank, on_axis

from .meshes import mixed, mixing, mixing_states


def step(state, odd):
    """The second array's last tile overhangs, and its tasks take several turns on a worker."""
    return mixing(state), lax.all_gather(odd, "r")


if __name__ == "__main__":
    for ranks in (2, 4):
        states, odd = mixing_states(ranks), mixing_states(ranks, 150_001)
        card = SharedCard(jaxpr_of_a_rank(on_axis(step, "r", ranks), states[0], odd[0]), ranks)
        run = card.run(list(zip(states, odd, strict=True)), 5, carried={0: 0})
        assert not run.error, run.error
        for rank, (state, gathered) in enumerate(run.outputs):
            np.testing.assert_array_equal(state, mixed(states, 5)[rank])
            np.testing.assert_array_equal(gathered, odd)
    print("finished")
