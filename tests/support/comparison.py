"""What it means for a megakernel's results to be correct."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.comparison.agreement import to_host
from jax_mpk.tolerance import FLOAT32_TOLERANCE, POOL, narrow_tolerance, relative_error, widened


def _is_narrow(array):
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4


def in_float32(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32) if _is_narrow(x) else x, tree)


def under_xla(fn, **compiler_options):
    """`fn` compiled by XLA, at its highest matmul precision."""
    compiled = jax.jit(fn, compiler_options=compiler_options or None)

    def run(*args):
        with jax.default_matmul_precision("highest"):
            return compiled(*args)

    return run


def _leaves(ours, xla):
    assert jax.tree.structure(ours) == jax.tree.structure(xla)
    for (path, got), want in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(xla), strict=True):
        name, got, want = f"result{jax.tree_util.keystr(path)}", to_host(got), to_host(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        yield name, got, want


def assert_correct(ours, xla, float32_run=None, before=None):
    """Compares two pytrees of results.

    `float32_run` is XLA's result on the same values widened to float32. It is needed if the step computes
    in a narrower type. `before` has, for each result that is a cache, its value before the step, and None
    for each other. Slots that XLA left alone must then be exact, and the written ones are judged on their
    own; an int8 cache's may differ by a rounding.
    """
    leaves = list(_leaves(ours, xla))
    truths = [None] * len(leaves) if float32_run is None else map(to_host, jax.tree.leaves(float32_run))
    olds = [None] * len(leaves) if before is None else jax.tree.leaves(before, lambda x: x is None)
    narrow = [got.dtype for _, got, _ in leaves if _is_narrow(got)]
    assert float32_run is not None or not narrow, "a narrow float is judged against a float32 run"
    coarsest = max(narrow or [jnp.bfloat16], key=lambda dtype: float(jnp.finfo(dtype).eps))
    pools = {}
    for (name, got, want), truth, old in zip(leaves, truths, olds, strict=True):
        is_quantised = old is not None and got.dtype == np.int8
        if not (jnp.issubdtype(got.dtype, jnp.inexact) or is_quantised):
            np.testing.assert_array_equal(got, want, name)
            continue
        if old is not None:
            old = to_host(old)
            differs = want != old
            if truth is not None and want.shape[-1] == 1:  # a lone narrow scale may round to its old value
                differs |= widened(truth) != widened(old)
            written = np.broadcast_to(differs.any(-1, keepdims=True), want.shape)
            assert got[~written].tobytes() == old[~written].tobytes(), f"{name} changed in an unwritten slot"
            got, want, truth = got[written], want[written], None if truth is None else truth[written]
        if truth is not None:
            pool = pools.setdefault(name if got.size >= POOL else f"the small {got.dtype} results", [])
            pool.append([widened(array).ravel() for array in (got, want, truth)])
        elif is_quantised:
            off = abs(widened(got) - widened(want))
            assert off.max(initial=0) <= 1 and off.sum() <= 1 + off.size / 100, f"{name} is rounded wrongly"
        else:
            error = relative_error(got, want)
            assert error <= FLOAT32_TOLERANCE, f"{name} is off by {error:.2e}"
    for name, pool in pools.items():
        got, want, truth = (np.concatenate(arrays) for arrays in zip(*pool, strict=True))
        error, allowed = relative_error(got, truth), narrow_tolerance(want, truth, coarsest)
        assert error <= allowed, f"{name}: off by {error:.2e}, where {allowed:.2e} is allowed"


def assert_elements_match(ours, xla, ulps=0):
    """Every element on its own: integers exactly, and floats within `ulps`. At 0, a zero's sign counts."""
    for name, got, want in _leaves(ours, xla):
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, name)
            continue
        info = jnp.finfo(got.dtype)
        # A narrow float is computed in float32, so that only its last rounding can differ.
        relative = float(info.eps) * (min(ulps, 1) if _is_narrow(got) else ulps)
        absolute = float(info.tiny) if ulps else 0  # XLA may flush subnormals
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(widened(got), widened(want), relative, absolute, err_msg=name)
        if not ulps and got.dtype.kind != "c":
            zeros = widened(want) == 0
            np.testing.assert_array_equal(
                np.signbit(widened(got)[zeros]), np.signbit(widened(want)[zeros]), name
            )
