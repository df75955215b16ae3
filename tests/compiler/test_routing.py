"""Memory idles from a router's operand to the experts' first loads, so little may lie between them."""

import jax
import jax.numpy as jnp
import pytest
from small_programs import Passes, array

from benchmarks.architectures.experts import apply_experts, weighted_sum
from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.ir.tasks import Local, Mailbox
from jax_mpk.compiler.text.tasks import stages_text

BF16 = jnp.bfloat16


def mixture(shared_width):
    def step(x, router, experts, shared, head):
        shares, choices = jax.lax.top_k(jax.nn.softmax((x @ router).astype(jnp.float32)), 6)
        x += weighted_sum(apply_experts(x, experts, choices), shares)
        return (x * jax.lax.rsqrt((x * x).sum())) @ head

    def beside_a_shared_expert(x, *weights):
        return step(x, *weights), x @ weights[2]

    up, down = array(64, 2048, 512, dtype=BF16), array(64, 512, 2048, dtype=BF16)
    x, router, shared, head = (
        array(*shape, dtype=BF16) for shape in [(1, 1, 2048), (2048, 64), (2048, shared_width), (2048, 4096)]
    )
    experts = {"gate": up, "up": up, "down": down}
    return Passes(beside_a_shared_expert, x, router, experts, shared, head).tasks.stages


@pytest.mark.parametrize(("shared_width", "workers"), [(4096, 8), (65536, 1)])
def test_a_router_gets_workers_unless_its_neighbours_hide_it(shared_width, workers):
    (router,) = (stage for stage in mixture(shared_width) if stage.call and stage.call.shape == "2048x64")
    assert router.workers == workers


def test_one_stage_finds_the_experts_and_does_nothing_twice():
    stages = mixture(4096)
    product = next(stage for stage in stages if stage.is_routed)
    (choices,) = {access.attr for access in loads(*product.call.exprs) if isinstance(access.attr, Mailbox)}
    (routing,) = (stage for stage in stages if choices in stage.sent)
    # The softmax's two, the ranks, the chosen keys, and each row's group.
    assert sum(phase.over is not None for phase in routing.phases) == 5
    assert len({phase.step for phase in routing.phases}) == 7
    assert stages_text([routing]).count("exp(") == 2


def test_the_order_of_the_experts_arrives_before_their_results_are_polled():
    head = next(stage for stage in mixture(4096) if stage.level > 2 and stage.call and not stage.is_routed)
    accesses = (access for access in head.loads if isinstance(access.attr, Mailbox))
    orders = [inner.attr for access in accesses for inner in loads(*access.operands)]
    assert orders and all(isinstance(order, Local) for order in orders)


def test_a_small_reduction_loads_strided_taps_before_its_operand_arrives():
    def step(x, weight, taps):
        mixed = (x @ weight) * taps[:, 0] + taps[:, 1]
        return mixed / (mixed * mixed).sum()

    stage = Passes(step, array(4096), array(4096, 128), array(128, 4)).tasks.stages[-1]
    (total,) = (phase for phase in stage.phases if phase.over)
    assert all(isinstance(access.attr, Local) for access in loads(total.value))


def test_a_copy_that_only_a_write_awaits_runs_where_workers_are_idle():
    def step(x, taps, first, wide, narrow):
        new = x @ first
        mixed = jnp.tanh(jnp.tanh(new + taps[0]) @ wide) @ narrow
        return mixed, jnp.concatenate([taps[1:], new[None]])

    shapes = (256,), (3, 8192), (256, 8192), (8192, 4096), (4096, 8)
    stages = Passes(step, *(array(*shape, dtype=BF16) for shape in shapes)).tasks.stages
    written = {read.buffer for stage in stages if stage.kind == "write" for read in stage.reads}
    (copy,) = (stage for stage in stages if stage.kind == "light" and not written.isdisjoint(stage.sent))
    beside = [stage for stage in stages if stage.level == copy.level and stage.kind != "write"]
    assert copy.level > 2 and sum(stage.workers for stage in beside) <= 132


def test_many_rows_choose_their_experts_on_many_workers():
    def choose(x, router):
        shares, choices = jax.lax.top_k(jax.nn.softmax((x @ router).astype(jnp.float32)), 8)
        return shares / shares.sum(-1, keepdims=True), choices

    stages = Passes(choose, array(128, 2048, dtype=BF16), array(2048, 128, dtype=BF16)).tasks.stages
    ranking = [stage for stage in stages if not stage.call and any(phase.over for phase in stage.phases)]
    assert ranking and min(stage.tasks for stage in ranking) >= 32
