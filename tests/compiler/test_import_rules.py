"""Each rule gives XLA's values, as run by the interpreter."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import array_cases, scalar_cases
from support.case import ints, whole_numbers
from support.comparison import assert_elements_match
from support.interpreter import interpreted

from jax_mpk.compiler.importer.steps import CALLS, IDENTITIES, flatten_jaxpr
from jax_mpk.compiler.importer.table import RULES

CASES = scalar_cases.CASES + array_cases.CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_are_xlas(case):
    case.check(interpreted)


def test_every_rule_has_a_case():
    used = set()
    for case in CASES:
        with jax.enable_x64(case.x64):
            used |= {step.name for step in flatten_jaxpr(jax.make_jaxpr(case.fn)(*case.args), "cpu").steps}
    used.add("pbroadcast")  # XLA has none for CPUs to compare with, so tests/ranks checks its values
    # No public function gives these in every supported jax.
    assert set(RULES) - used <= {"all_gather_invariant", "empty", "empty2", "log2", "one_minus_square"}


def test_the_docs_list_exactly_the_supported_primitives():
    page = (Path(__file__).parents[2] / "docs/primitives.md").read_text()
    table = page.split("## Supported")[1].split("\n## ")[0]
    cells = [row.split("|")[2] for row in table.splitlines() if row.startswith("|")]
    listed = [name for cell in cells for name in re.findall(r"`([\w-]+)`", cell)]
    assert sorted(listed) == sorted(
        {*RULES, *CALLS, *IDENTITIES, "cond", "platform_index", "scan", "shard_map"}
    )


@pytest.mark.parametrize("rows", [6, 60])
def test_the_last_of_several_writes_to_one_slot_wins(rows):
    slots, new = whole_numbers(rows, dtype=np.int32, limit=4), np.arange(rows, dtype=np.float32)
    expected = np.full(6, -1, np.float32)
    for slot, value in zip(slots, new, strict=True):
        expected[slot] = value
    assert_elements_match(interpreted(lambda i, x: jnp.full(6, -1.0).at[i].set(x))(slots, new), expected)


def test_keys_are_arguments_constants_and_results():
    fixed, many = jax.random.key(5), jax.random.split(jax.random.key(6), 2)

    def step(key, which):
        return key, jax.random.split(key), jax.random.bits(fixed, (3,)), many[which], fixed

    args = jax.random.key(1), ints(1)
    assert_elements_match(interpreted(step)(*args), step(*args))


def test_normal_draws_are_close_to_xlas():
    def draw(key):
        return jax.random.normal(key, (500,)), jax.random.gumbel(key, (500,), jnp.float32) + 9

    assert_elements_match(interpreted(draw)(jax.random.key(0)), draw(jax.random.key(0)), ulps=64)


def test_narrow_floats_are_rounded_before_they_are_ranked():
    def step(x):
        scaled = x * 1.0078125
        return scaled, scaled >= jax.lax.top_k(scaled, 3)[0][-1], scaled.argmax()

    for seed in range(5):
        scaled, kept, best = interpreted(step)(whole_numbers(64, dtype=jnp.bfloat16, seed=seed, limit=250))
        np.testing.assert_array_equal(kept, scaled >= np.sort(scaled)[-3])
        assert best == scaled.argmax()
