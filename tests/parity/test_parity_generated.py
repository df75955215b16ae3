"""Generated steps, which mix spellings that no other test puts together."""

import jax
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import always_tiled, card, on_warpgroups
from support.tiers import slow, slow_but_for

from benchmarks.architectures.architecture import abstract, drawn
from benchmarks.decoder import host_draws
from benchmarks.generated import generate
from benchmarks.generated.step import MOST_BYTES, bytes_in
from jax_mpk.comparison.agreement import judge
from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.reference import in_float32 as widened_step


def tiny(text):
    step = generate(str(text), is_tiny=True)
    return step.step, drawn(step.arguments(), host_draws())


def check_step(text, target):
    flat = FlatStep(*tiny(text), donate_argnums=1)
    ours = compiled(flat.function("xla"), target=target)(*flat.arrays)
    xla, truth = (jax.jit(fn)(*flat.arrays) for fn in (flat.function("xla"), widened_step(flat.jaxpr)))
    found = judge(flat, flat.arrays, ours, xla, truth)
    assert not found.faults and 0 < found.allowed < 0.2


@pytest.mark.parametrize("seed", slow_but_for(range(60), quick=(2, 3)))
def test_a_step_gives_xlas_results(seed):
    check_step(seed, card() if seed % 2 else None)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(100, 140))
def test_a_step_gives_them_on_the_paths_for_many_rows(seed):
    check_step(f"{seed},batch={(9, 37, 70)[seed % 3]}", always_tiled(on_warpgroups(card(workers=6))))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 90))
def test_a_step_gives_xlas_results_in_float32(seed):
    made = generate(f"{seed},float32=activations", is_tiny=True).choices.made
    # A narrow cache's or state's roundings may fall either way.
    widened = [f"{name}=float32" for name in ("cache.dtype", "state.dtype") if name in made]
    step = generate(",".join([str(seed), "float32=activations", *widened]), is_tiny=True)
    args = in_float32(drawn(step.arguments(), host_draws()))
    assert_correct(compiled(step.step, target=card())(*args), under_xla(step.step)(*args))


@pytest.mark.host
@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 300))])
def test_real_sizes_fit_and_each_state_is_replaced_by_its_like(seeds):
    for seed in seeds:
        step = generate(str(seed))
        args = abstract(step.arguments())
        assert bytes_in(args) <= MOST_BYTES and step.batch in (1, 8, 32)
        assert abstract(jax.eval_shape(step.step, *args)[1]) == args[1], step.choices


@pytest.mark.host
def test_a_forced_draw_changes_no_other():
    drawn, forced = (generate(text, is_tiny=True).choices.made for text in ("3", "3,batch=5,norm=layer"))
    assert forced == drawn | {"batch": 5, "norm": "layer"}
    for text, message in {
        "x": "SEED",
        "3,norm=batch": "one of rms",
        "3,batch=0": "1 or more",
        "3,a=1": "no a",
    }.items():
        with pytest.raises(ValueError, match=message):
            generate(text)


@pytest.mark.host
@pytest.mark.parametrize("write", ["index", "scatter", slow("where"), slow("one_hot"), slow("ring")])
def test_ways_of_writing_a_cache_agree(write):
    def results(write):
        step, args = tiny(f"4,batch=1,cache.order=skbd,cache.write={write},cache.packing=second")
        return jax.jit(step)(*args)

    assert_correct(results(write), results("slice"))
