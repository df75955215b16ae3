"""The comparison itself notices what it must."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct

TRUTH = np.random.default_rng(0).normal(size=(400, 16)).astype(np.float32)


def test_float32_has_a_fixed_tolerance():
    assert_correct(TRUTH * np.float32(1.00005), TRUTH)
    for wrong in (TRUTH * np.float32(1.0002), np.where(TRUTH > 3, np.nan, TRUTH)):
        with pytest.raises(AssertionError, match="off by"):
            assert_correct(wrong, TRUTH)


def test_a_narrow_float_may_be_twice_as_far_off_as_xla():
    def off_by(error):
        return (TRUTH * (1 + error)).astype(jnp.bfloat16)

    assert_correct(off_by(0.03), off_by(0.02), TRUTH)
    with pytest.raises(AssertionError, match="off by"):
        assert_correct(off_by(0.05), off_by(0.02), TRUTH)


@pytest.mark.parametrize(("slot", "message"), [(7, "off by"), (8, "unwritten")])
def test_cache_slots_are_judged_on_their_own(slot, message):
    after = TRUTH.copy()
    after[7] += 1
    wrong = after.copy()
    wrong[slot] *= np.float32(1.0005)
    assert_correct(wrong, after)
    with pytest.raises(AssertionError, match=message):
        assert_correct(wrong, after, before=TRUTH)
