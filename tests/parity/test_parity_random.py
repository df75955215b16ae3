"""Random programs, with their states donated, planned for several kinds of device."""

import dataclasses
from functools import partial

import jax
import pytest
from support.engines import compiled
from support.random_programs import campaign_seeds, check_random_program

from jax_mpk.compiler.target import cpu_target, named_target

# The CPU back end runs any plan. A GPU runs only its own.
TARGETS = [
    None,
    "h100",
    cpu_target(7),
    "rtx4090",
    cpu_target(1),
    dataclasses.replace(named_target("a100"), workers=5),
]


def check(seed):
    target = TARGETS[seed % len(TARGETS)] if jax.default_backend() == "cpu" else None
    check_random_program(partial(compiled, donate=0, target=target), seed)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", campaign_seeds())
def test_random_program_campaign(seed):
    check(seed)
