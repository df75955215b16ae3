"""Steps that run every expert, and then pick among the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card
from support.tiers import slow

import jax_mpk
from benchmarks.architectures import ARCHITECTURES
from benchmarks.tuning import retuned

BF16 = jnp.bfloat16


def hidden_of(x, up):
    both = jnp.einsum("td,edf->tef", x, up)
    return jax.nn.silu(both[..., : up.shape[-1] // 2]) * both[..., up.shape[-1] // 2 :]


def results_of(x, up, down):
    return jnp.einsum("tef,efd->ted", hidden_of(x, up), down)


def one_hots(shares, chosen, experts):
    return (jax.nn.one_hot(chosen, experts, dtype=shares.dtype) * shares[..., None]).sum(1)


def scattered(shares, chosen, experts, fill=0, how="set"):
    empty = jnp.full((len(chosen), experts), fill, shares.dtype)
    return getattr(empty.at[jnp.arange(len(chosen))[:, None], chosen], how)(shares)


def mixed_by(weights_of):
    def step(x, up, down, shares, chosen):
        return jnp.einsum("te,ted->td", weights_of(shares, chosen, len(up)), results_of(x, up, down))

    return step


def masked(shares, chosen, experts):
    is_chosen = (chosen[..., None] == jnp.arange(experts)).any(1)
    weights = jnp.where(is_chosen, shares[:, :1] + jnp.arange(experts, dtype=shares.dtype), 0)
    return weights / (weights.sum(-1, keepdims=True) + 1)


def where_equal(x, up, down, shares, chosen):
    is_chosen = chosen[..., None] == jnp.arange(len(up))
    return jnp.where(is_chosen[..., None], results_of(x, up, down)[:, None], 0).sum((1, 2))


def before_down(x, up, down, shares, chosen):
    return jnp.einsum("tef,efd->td", hidden_of(x, up) * one_hots(shares, chosen, len(up))[..., None], down)


def flat_down(x, up, down, shares, chosen):
    hidden = hidden_of(x, up) * scattered(shares, chosen, len(up))[..., None]
    return hidden.reshape(len(x), -1) @ down.reshape(-1, down.shape[-1])


def on_the_input(x, up, down, shares, chosen):
    gates = jax.nn.sigmoid(scattered(shares, chosen, len(up), -jnp.inf))
    hidden = jax.nn.silu(jnp.einsum("ted,edf->etf", x[:, None] * gates[..., None], up))
    return (hidden[..., : down.shape[1]] @ down).sum(0)


def under_vmap(x, up, down, shares, chosen):
    def expert(up, down):
        hidden = (x @ up)[:, ::2]
        return (hidden * jax.lax.rsqrt((hidden**2).mean(-1, keepdims=True))) @ down + down[0]

    return (jax.vmap(expert)(up, down) * one_hots(shares, chosen, len(up)).T[..., None]).sum(0)


def after_each_product(x, up, down, shares, chosen):
    def picked(rows, weights):
        one_hot = jax.nn.one_hot(chosen.ravel(), len(up), axis=0, dtype=rows.dtype)
        return jnp.einsum("er,ern->rn", one_hot, jnp.einsum("rk,ekn->ern", rows, weights))

    return picked(jax.nn.gelu(picked(jnp.repeat(x, chosen.shape[1], 0), up))[:, : down.shape[1]], down)


def taken(x, up, down, shares, chosen):
    return jnp.take_along_axis(results_of(x, up, down), chosen[..., None], 1, fill_value=0)


def one_by_one(x, up, down, shares, chosen):
    results = results_of(x, up, down)
    return sum(shares[:, j, None] * results[jnp.arange(len(x)), chosen[:, j]] for j in range(chosen.shape[1]))


def expert(x, up, down):
    both = x @ up
    return (jax.nn.silu(both[:, : len(down)]) * both[:, len(down) :]) @ down


def stacked_in_a_loop(x, up, down, shares, chosen):
    sent = jax.nn.one_hot(chosen, len(up), axis=1, dtype=x.dtype)
    inputs = jnp.einsum("td,tek->ted", x, sent)
    results = jnp.stack([expert(inputs[:, e], up[e], down[e]) for e in range(len(up))], 1)
    return jnp.einsum("ted,tek->td", results, sent * shares[:, None])


def added_in_a_loop(x, up, down, shares, chosen):
    for_all = x
    for e in range(len(up)):
        for_all += jnp.where(chosen == e, shares, 0).sum(1, keepdims=True) * expert(x, up[e], down[e])
    return for_all + jnp.tanh(x)


def scanned(x, up, down, shares, chosen):
    def add(total, own):
        return total + own[0][:, None] * expert(x, *own[1:]), None

    return jax.lax.scan(add, jnp.zeros_like(x), (scattered(shares, chosen, len(up)).T, up, down))[0]


def counted(x, up, down, shares, chosen):
    def add(e, total):
        return total + jnp.where((chosen == e).any(1, keepdims=True), expert(x, up[e], down[e]), 0)

    return jax.lax.fori_loop(0, len(up), add, jnp.zeros_like(x))


def mapped(x, up, down, shares, chosen):
    return jax.lax.map(lambda own: expert(x, *own), (up, down))[chosen, jnp.arange(len(x))[:, None]]


def switched(x, up, down, shares, chosen):
    branches = [lambda row, e=e: expert(row[None], up[e], down[e]) for e in range(len(up))]
    return jax.vmap(lambda row, own: jax.lax.switch(own, branches, row))(x, chosen[:, -1])


def overwritten(x, up, down, shares, chosen):
    result = x
    for e in range(len(up)):
        result = jnp.where(chosen[:, :1] == e, expert(x, up[e], down[e]), result)
    return result


LOOPS = stacked_in_a_loop, added_in_a_loop, scanned, counted, mapped, switched, overwritten
SPELLINGS = {
    "one_hots": mixed_by(one_hots),
    "set": mixed_by(scattered),
    "add": mixed_by(lambda *given: scattered(*given, how="add")),
    "softmax": mixed_by(lambda *given: jax.nn.softmax(scattered(*given, -jnp.inf))),
    "masked": mixed_by(masked),
    "a_ranks_share": mixed_by(
        lambda shares, chosen, count: one_hots(shares, chosen, 2 * count)[:, 3 : 3 + count]
    ),
    **{
        step.__name__: step
        for step in (where_equal, before_down, flat_down, on_the_input, under_vmap, after_each_product, taken)
    },
    **{step.__name__: step for step in (one_by_one, *LOOPS)},
}


def shapes_of(rows, picks, experts, width, hidden):
    return (rows, width), (experts, width, 2 * hidden), (experts, hidden, width), (rows, picks)


def report_of(step, rows, picks, experts, width=2048, hidden=1024):
    """And the bytes of one expert."""
    arrays = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes_of(rows, picks, experts, width, hidden)]
    chosen = jax.ShapeDtypeStruct((rows, picks), jnp.int32)
    return jax_mpk.explain(step, *arrays, chosen, target="h100"), 3 * width * hidden * 2


@pytest.mark.host
@pytest.mark.parametrize(("rows", "picks"), [(1, 1), (1, 8), (3, 2), (8, 8)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_the_picked_experts_are_read(spelling, rows, picks):
    report, each = report_of(SPELLINGS[spelling], rows, picks, 128)
    assert report.bytes_read < 1.02 * rows * picks * each
    # The warning compares with XLA on the plan's own bytes, where XLA would read every expert.
    assert not [note for note in report.slow_paths if not note.is_warning]


@pytest.mark.host
def test_a_large_scatter_picks_too():
    report, each = report_of(SPELLINGS["set"], 6, 20, 512, hidden=256)
    assert report.bytes_read < 1.02 * 6 * 20 * each


@pytest.mark.host
@pytest.mark.parametrize("spelling", ["one_hots", "taken"])
def test_all_are_read_once_where_most_are_picked(spelling):
    report, each = report_of(SPELLINGS[spelling], 32, 4, 16)
    assert 16 * each < report.bytes_read < 1.1 * 16 * each
    assert report.hops <= 5 and not report.slow_paths


@pytest.mark.host
def test_results_that_are_all_returned_are_not_computed_twice():
    def step(x, up, down, shares, chosen):
        results = results_of(x, up, down)
        return results, jnp.einsum("te,ted->td", one_hots(shares, chosen, len(up)), results)

    report, each = report_of(step, 1, 2, 16)
    assert report.bytes_read < 1.01 * 16 * each


@pytest.mark.host
def test_a_threshold_on_the_scores_is_said_to_read_every_expert():
    def step(x, up, down, *_):
        scores = x @ down[:, 0].T
        weights = jnp.where(scores >= jax.lax.top_k(scores, 2)[0][:, -1:], scores, 0)
        return jnp.einsum("te,ted->td", weights, results_of(x, up, down))

    assert "reads every expert" in str(report_of(step, 1, 2, 16)[0])


@pytest.mark.host
def test_int8_experts_behind_one_hots():
    model = ARCHITECTURES["grok1"]
    report = jax_mpk.explain(model.step, *model.abstract_arguments(), target="h100")
    assert report.bytes_read < 1.01 * model.needed_bytes() and not report.slow_paths


def check(step, chosen, experts, dtype, target, poisons=True):
    """A NaN in an expert that no key reaches would show if it ran."""
    random, chosen = np.random.default_rng(0), np.array(chosen, np.int32)
    shapes = shapes_of(*chosen.shape, experts, 64, 32)
    x, up, down, shares = (random.normal(0, 0.3, shape).astype(dtype) for shape in shapes)
    arrays = x, up, down, abs(shares), chosen
    xla, truth = under_xla(step)(*arrays), under_xla(step)(*in_float32(arrays)) if dtype == BF16 else None
    if poisons:
        up, down = (jnp.asarray(stack).at[experts // 2].set(np.nan) for stack in (up, down))
    assert_correct(compiled(step, target=target)(x, up, down, *arrays[3:]), xla, truth)
    return jax_mpk.explain(step, *arrays, target=target)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        (name, np.float32)
        if name in ("one_hots", "set", "flat_down", "under_vmap", "taken")
        else slow(name, np.float32)
        for name in SPELLINGS
    ]
    + [slow(name, BF16) for name in SPELLINGS],
)
def test_keys_may_repeat_or_be_out_of_range(spelling, dtype):
    check(SPELLINGS[spelling], [[4, 4, 40], [-1, 31, -99]], 32, dtype, retuned(card(), hop=0))


@pytest.mark.slow
def test_a_long_loop_picks_too():
    check(stacked_in_a_loop, [[4, 129, 140], [-1, 127, 128]], 141, np.float32, retuned(card(), hop=0))


@pytest.mark.parametrize("spelling", ["one_hots", slow("before_down"), slow("after_each_product")])
def test_picks_form_crews(spelling):
    chosen = np.random.default_rng(1).integers(-1, 6, (8, 2))
    target = retuned(card(), hop=0, grouping_time=0, grouped_share=1)
    assert "members" in check(SPELLINGS[spelling], chosen, 48, BF16, target).show("match")


def test_picks_among_experts_that_all_run():
    chosen = [[1, 1, 9], [-1, 3, 0]]
    assert "clamp" in check(SPELLINGS["one_hots"], chosen, 5, np.float32, card(), poisons=False).show("match")
