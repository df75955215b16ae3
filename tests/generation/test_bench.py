import jax
import pytest
from tiny_checkpoints import CONFIG

from jax_mpk.bench import ParityError, Workload, measure
from jax_mpk.bench.parity import Reference
from jax_mpk.generation import Sampling
from jax_mpk.generation.step import bytes_per_step
from jax_mpk.models import abstract_model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_parity_check_tells_right_from_wrong(dtype):
    workload = Workload("tiny", abstract_model(CONFIG, dtype), batch=2, position=30)
    weights, cache, tokens, positions, controls = workload.random_arguments()
    reference = Reference(
        jax.tree.structure(workload.model).unflatten(weights), cache, tokens, positions, controls
    )
    with jax.default_matmul_precision("highest"):
        written, chosen, _ = jax.jit(workload.step())(weights, cache, tokens, positions, controls)

    parity = reference.judge(written, chosen)
    assert parity.error <= parity.allowed < 0.05
    for wrong in ([written[0], cache[1]], jax.tree.map(lambda x: x * 1.05, written)):
        with pytest.raises(ParityError, match="keys and values"):
            reference.judge(wrong, chosen)
    with pytest.raises(ParityError, match="Token 200 was chosen"):
        reference.judge(written, chosen.at[1].set(200))


@pytest.mark.parametrize("engine", ["xla", "mpk"])
def test_a_sampled_step_is_measured(engine):
    sampling = Sampling(top_k=3, seed=0)
    workload = Workload("tiny", abstract_model(CONFIG, "float16"), batch=2, sampling=sampling, steps=4)
    result = measure(workload, bandwidth=1e9, engines=[engine], repeats=1)
    timing = result.timings[engine]
    assert result.floor_us == pytest.approx(result.bytes_per_step / 1e3)
    assert timing.gigabytes_per_second == pytest.approx(result.floor_us / timing.step_us)
    assert timing.parity_error <= timing.parity_allowed


def test_bytes_follow_the_position_and_the_window_and_skip_unread_rows():
    untied, tied = abstract_model(CONFIG), abstract_model(CONFIG, tie_word_embeddings=True)
    windowed = abstract_model(CONFIG, model_type="mistral", sliding_window=10)
    slot = 2 * 2 * 16 * 2  # layers, keys and values, head size, bytes
    assert bytes_per_step(tied, 1, 0) == 2 * sum(leaf.size for leaf in jax.tree.leaves(tied)) + slot
    assert bytes_per_step(untied, 1, 0) == bytes_per_step(tied, 1, 0) + 2 * 48
    assert bytes_per_step(tied, 3, 100) - bytes_per_step(tied, 3, 0) == 300 * slot
    assert bytes_per_step(windowed, 1, 100) == bytes_per_step(untied, 1, 9)
