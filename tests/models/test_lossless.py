"""Models whose matrices are packed."""

import jax
import numpy as np
import pytest
from support.packed import bits_of
from tiny_checkpoints import CONFIG, SMOLLM2, load_or_skip, random_tensors, write_checkpoint

import jax_mpk
from jax_mpk.models import load, load_abstract
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.tolerance import narrow_tolerance, relative_error

SIZES = {"hidden_size": 528, "intermediate_size": 512, "num_hidden_layers": 1}


def assert_same_weights(packed, plain):
    """A packed model holds its matrices as [out, in], and a plain one as [in, out]."""
    leaves = jax.tree.leaves(jax_mpk.unpack(packed)), jax.tree.leaves_with_path(plain)
    for ours, (path, wanted) in zip(*leaves, strict=True):
        is_transposed = "kernel" in jax.tree_util.keystr(path)
        np.testing.assert_array_equal(bits_of(ours), bits_of(wanted).T if is_transposed else bits_of(wanted))


def test_loading_changes_no_weight_and_refuses_other_types(tmp_path):
    write_checkpoint(tmp_path, random_tensors(CONFIG | SIZES), **SIZES)
    packed, plain = (load(tmp_path, "bfloat16", quantize=name) for name in ("lossless", None))
    assert_same_weights(packed, plain)
    abstract = load_abstract(tmp_path, "bfloat16", quantize="lossless")
    assert size_in_bytes(abstract) == size_in_bytes(packed) < 0.85 * size_in_bytes(plain)
    with pytest.raises(ValueError, match="only bfloat16 weights, not float32"):
        load(tmp_path, "float32", quantize="lossless")


@pytest.mark.slow
@pytest.mark.backend
def test_real_weights_shrink_and_give_the_same_logits():
    plain = load_or_skip(SMOLLM2, "bfloat16")
    packed = load(SMOLLM2, quantize="lossless")
    assert_same_weights(packed, plain)
    assert size_in_bytes(packed) < 0.78 * size_in_bytes(plain)

    def logits(model):
        return model(np.arange(100, 108)[None], np.zeros(1, np.int32), model.empty_cache(1, 64))[0]

    def run(step, model):
        return np.asarray(jax.jit(step)(model))

    with jax.default_matmul_precision("highest"):
        exact = run(logits, jax.tree.map(lambda array: array.astype("float32"), plain))
    allowed = narrow_tolerance(run(logits, plain), exact, plain.dtype)
    for step in (logits, jax_mpk.megakernel(logits)):
        assert relative_error(run(step, packed), exact) <= allowed
