"""A program asks Python something in each turn of a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_mpk.runtime.host_call import Answerer, post

pytestmark = pytest.mark.backend


@jax.jit
def loop(number, x):
    def turn(x, _):
        posted, x = post(number, x, jax.ShapeDtypeStruct((3, 50_000), jnp.int32), x)
        return posted.collect(x := 2 * x)[:, -1] + x, x

    return jax.lax.scan(turn, x, length=5)[0]


def test_runs_that_are_queued_each_get_their_own_replies():
    def replying(offset):
        return Answerer(lambda message: np.broadcast_to(message[::-1, None] + offset, (3, 50_000)))

    answerers, x = [replying(np.int32(offset)) for offset in range(3)], np.int32([1, 2, 5])
    found = [loop(np.int32(answerer.number), x) for answerer in answerers]
    for offset, own in enumerate(found):
        expected = x
        for _ in range(5):
            expected = expected[::-1] + offset + 2 * expected
        np.testing.assert_array_equal(own, expected)


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt()])
def test_a_failure_is_kept_as_it_was_raised(error):
    def fail(message):
        raise error

    answerer = Answerer(fail)
    assert loop(np.int32(answerer.number), np.int32([1, 0, 0])).tolist() == [32, 0, 0]
    assert answerer.failure is error


def test_a_run_whose_answerer_is_gone_gets_zeros():
    number = Answerer(np.copy).number
    assert loop(np.int32(number), np.int32([1, 0, 0])).tolist() == [32, 0, 0]
