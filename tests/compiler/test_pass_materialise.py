import jax.numpy as jnp
from small_programs import Passes, array, assert_prints, mlp

from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.text.tasks import stages_text


def kinds(passes):
    return [stage.kind for stage in passes.tasks.stages]


def test_light_work_is_inlined_and_its_reductions_go_to_shared_memory():
    assert_prints(
        stages_text(Passes(lambda x: jnp.exp(x - x.max()), array(256)).tasks.stages),
        """
        stage 0: light, level 1, task < 1
          max0: shared float[] in 2 parts
          table0: shared float[256]
          max0[] = max over r < 256 of argument0[r]
          table0[j0] = argument0[j0] for j0 < 256
          barrier
          result0[b0] = exp(table0[b0] - max0[]) for b0 < 256
        """,
    )


def test_only_what_passes_between_stages_gets_a_mailbox():
    tasks = Passes(mlp, array(512), array(512, 1024), array(1024, 8192)).tasks
    (hidden,) = tasks.mailboxes
    assert hidden.shape == (1024,) and tasks.readers[hidden] == [tasks.stages[1]]
    assert [write.buffer for write in tasks.stages[1].writes] == list(tasks.results)


def test_each_task_of_a_product_repeats_the_norm_before_it():
    passes = Passes(lambda x, w: (x - x.mean()) @ w, array(512), array(512, 8192))
    assert kinds(passes) == ["product"]
    assert "add0[] = add over r < 512 of argument0[r]" in stages_text(passes.tasks.stages)


def test_a_reduction_too_large_to_repeat_gets_a_stage():
    passes = Passes(lambda x, w: jnp.abs(x).max(0) @ w, array(256, 512), array(512, 8192))
    assert kinds(passes) == ["light", "product"]


def test_an_address_that_needs_a_reduction_comes_from_an_earlier_stage_with_no_note():
    passes = Passes(lambda x, w: x @ w[x[:8].argmax()], array(512), array(8, 512, 8192))
    assert kinds(passes) == ["light", "product"] and not passes.tasks.notes
    assert "weights: argument1[clamp(" in stages_text(passes.tasks.stages)


def test_a_costly_value_that_is_needed_later_is_computed_once_beside_the_critical_path():
    def deeper(x, a, b):
        angle = jnp.sin(x)
        return (jnp.tanh(x @ a) @ a * angle) @ b

    passes = Passes(deeper, array(512), array(512, 512), array(512, 8192))
    (aside,) = (stage for stage in passes.tasks.stages if stage.kind == "light")
    assert aside.level == 1 and stages_text(passes.tasks.stages).count("sin(") == 1


def test_each_phase_reads_only_locals_that_an_earlier_step_fills():
    def ranks_twice(x, y):
        def ranks(values, shift):
            keys = jnp.exp(values - shift) * values
            return (keys[:, None] < keys).sum(1)

        return ranks(y, (ranks(x, x.max()) * x).max())

    (stage,) = Passes(ranks_twice, array(64), array(64)).tasks.stages
    steps = {phase.buffer: phase.step for phase in stage.prologue}
    for phase in stage.prologue:
        assert all(steps.get(access.attr, -1) < phase.step for access in loads(*phase.exprs))
