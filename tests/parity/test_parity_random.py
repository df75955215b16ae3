"""Random programs in random surroundings, and random decoders, planned for several kinds of device."""

import dataclasses
import random
from functools import partial

import jax
import pytest
from support.decoding import check_form
from support.engines import compiled
from support.random_programs import campaign_seeds, check_random_program, check_random_surroundings
from support.tiers import slow_but_for

from benchmarks.decoder import SPELLINGS, Form, Sizes
from jax_mpk import check, megakernel, runtime
from jax_mpk.compiler.target import cpu_target, named_target

# Odd sizes on a few workers can earn this warning. Only the values matter here.

# The CPU back end runs any plan. A GPU runs only its own.
TARGETS = [
    None,
    "h100",
    cpu_target(7),
    "rtx4090",
    cpu_target(1),
    dataclasses.replace(named_target("a100"), workers=5),
]


def target_for(seed):
    return TARGETS[seed % len(TARGETS)] if jax.default_backend() == "cpu" else None


def check_seed(seed):
    with runtime.options(chaos_seed=seed):
        check_random_surroundings(partial(megakernel, target=target_for(seed)), seed)
    check()


@pytest.mark.parametrize("seed", slow_but_for(range(12), quick=range(4)))
def test_random_program(seed):
    check_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", campaign_seeds())
def test_random_program_campaign(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", slow_but_for([0, *campaign_seeds()[::3]], quick=[0]))
@pytest.mark.parametrize("move", ["look_up", "padding"])
def test_random_moves_of_one_kind(move, seed):
    check_random_program(partial(compiled, target=target_for(seed // 3)), seed, only=[move])


@pytest.mark.slow
@pytest.mark.parametrize("seed", campaign_seeds()[::4])
def test_random_decoder_campaign(seed):
    """Any spelling at any size, large enough for the tuned primitives."""
    choose = random.Random(seed).choice
    form = Form(**{part: choose(choices) for part, choices in SPELLINGS.items() if choose([True, False])})
    kv_heads = choose([1, 2, 3, 8])
    sizes = Sizes(
        layers=choose([1, 2]),
        width=choose([72, 200, 256, 576]),
        heads=kv_heads * choose([1, 2, 3, 7]),
        kv_heads=kv_heads,
        head_size=choose([16, 40, 64, 128]),
        mlp_width=choose([136, 250, 512, 1544]),
        vocabulary=choose([301, 1024, 4099]),
        batch=choose([1, 1, 2, 3, 5, 8, 16]),
        capacity=choose([40, 77, 256, 1031]),
    )
    dtype = choose(["bfloat16", "bfloat16", "float16", "float32"])
    print(form, sizes, dtype)
    with runtime.options(chaos_seed=seed):
        check_form(partial(compiled, donate=1, target=target_for(seed // 4)), form, sizes, dtype)
