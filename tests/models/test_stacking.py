"""The ways in which checkpoints store their experts."""

import numpy as np
import pytest
from tiny_checkpoints import random_tensors, write_checkpoint

from jax_mpk.models import CheckpointError, load

NAMES = ("gate_proj", "up_proj", "down_proj")
_GENERATOR = np.random.default_rng(0)
GATE, UP, DOWN = STACKS = [
    _GENERATOR.standard_normal((3, *shape), np.float32) for shape in ((80, 48), (80, 48), (48, 80))
]


def one_by_one(block, names):
    stacks = zip(names, STACKS, strict=True)
    return {f"{block}.experts.{n}.{name}.weight": stack[n] for name, stack in stacks for n in range(3)}


SPELLINGS = {
    "mixtral": one_by_one("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen": one_by_one("mlp", NAMES),
    "fused": {"mlp.experts.gate_up_proj": np.concatenate([GATE, UP], 1), "mlp.experts.down_proj": DOWN},
}


def load_with(folder, experts):
    tensors = {key: value for key, value in random_tensors().items() if ".mlp." not in key}
    own = experts | {"mlp.gate.weight": np.ones((3, 48), np.float32)}
    tensors |= {f"model.layers.{layer}.{key}": value for layer in range(2) for key, value in own.items()}
    return load(write_checkpoint(folder, tensors, shards=2, model_type="mixtral", num_local_experts=3))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_stacks(spelling, tmp_path):
    experts = load_with(tmp_path, SPELLINGS[spelling]).layers[1].mlp.experts
    for name, stack in zip(NAMES, STACKS, strict=True):
        np.testing.assert_array_equal(getattr(experts, name).weight[...], stack)


@pytest.mark.parametrize(
    ("absent", "cause"), [(1, "Expert 1 of"), (2, r"\[2, 80, 48\] instead of \[3, 80, 48\]")]
)
def test_a_missing_expert_is_named(absent, cause, tmp_path):
    experts = {key: value for key, value in SPELLINGS["qwen"].items() if f"{absent}.up_proj" not in key}
    with pytest.raises(CheckpointError, match=cause):
        load_with(tmp_path, experts)
