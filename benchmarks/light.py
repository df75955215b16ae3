"""Times work that no heavy operation matches against XLA's fusions, and prints a line of JSON for each case.

    python -m benchmarks.light
    python -m benchmarks.light --megabytes 64 transpose sum_first
    python -m benchmarks.light --explain h100 gather_rows

A step does the same to several bfloat16 arrays, so that neither a launch nor L2 counts for much.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_mpk

ARRAYS = 16


class Case(NamedTuple):
    work: Callable[..., Array]
    shape: tuple[int, ...]  # -1 stands for whatever gives it its size
    indexed: int | None = None  # the axis that a second operand picks from


def _softmax(x: Array, axis: int) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32), axis).astype(x.dtype)


CASES = {
    "scale": Case(lambda x: x * 3, (-1, 1024)),
    "slice_odd": Case(lambda x: x[:, 3:], (-1, 1024)),
    "reverse": Case(lambda x: x[:, ::-1], (-1, 1024)),
    "rotate_halves": Case(lambda x: jnp.concatenate([-x[..., 64:], x[..., :64]], -1), (-1, 8, 128)),
    "transpose": Case(jnp.transpose, (-1, 1024)),
    "transpose_float32": Case(lambda x: x.astype(jnp.float32).T, (-1, 1024)),
    "transpose_last": Case(lambda x: x.swapaxes(1, 2), (-1, 256, 64)),
    "transpose_first": Case(lambda x: x.swapaxes(0, 1), (-1, 16, 128)),
    "gather_rows": Case(lambda x, at: x[at], (-1, 256), 0),
    "gather_columns": Case(lambda x, at: x[:, at], (-1, 1024), 1),
    "sum_all": Case(jnp.sum, (-1, 1024)),
    "sum_last": Case(lambda x: x.sum(1), (-1, 1024)),
    "sum_last_short": Case(lambda x: x.sum(1), (-1, 64)),
    "sum_first": Case(lambda x: x.sum(0), (-1, 1024)),
    "sum_first_short": Case(lambda x: x.sum(0), (32, -1)),
    "sum_first_narrow": Case(lambda x: x.sum(0), (-1, 64)),
    "max_middle": Case(lambda x: x.max(1), (-1, 128, 128)),
    "sum_outer": Case(lambda x: x.sum((0, 2)), (-1, 32, 128)),
    "softmax_last": Case(lambda x: _softmax(x, 1), (-1, 1024)),
    "softmax_first": Case(lambda x: _softmax(x, 0), (-1, 1024)),
}


def abstract_case(name: str, megabytes: int, arrays: int = ARRAYS) -> tuple[Callable[..., Any], Any]:
    """The step, and its argument."""
    work, shape, indexed = CASES[name]
    x = jax.eval_shape(lambda: jnp.zeros(megabytes << 19, jnp.bfloat16).reshape(shape))
    picks = () if indexed is None else (jax.ShapeDtypeStruct((x.shape[indexed],), jnp.int32),)
    # With one more axis, no result can be taken for a state.
    return lambda operands: [work(*each)[None] for each in operands], [(x, *picks)] * arrays


def drawn(like: Any) -> Any:
    """Normal floats, and indices that are a permutation."""
    leaves, structure = jax.tree.flatten(like)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    return structure.unflatten(
        jax.random.permutation(key, a.size)
        if a.dtype == jnp.int32
        else jax.random.normal(key, a.shape, a.dtype)
        for key, a in zip(keys, leaves, strict=True)
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"all of them by default: {' '.join(CASES)}")
    parser.add_argument("--megabytes", type=int, default=4, help="of each array")
    parser.add_argument("--arrays", type=int, default=ARRAYS)
    parser.add_argument("--explain", metavar="CARD", help="print each plan for this card, and run nothing")
    options = parser.parse_args(argv)
    if min(options.megabytes, options.arrays) < 1 or not CASES.keys() >= set(options.cases):
        parser.error(f"sizes must be 1 or more, and cases among {', '.join(CASES)}")
    for name in options.cases or CASES:
        step, like = abstract_case(name, options.megabytes, options.arrays)
        if options.explain:
            print(name, jax_mpk.explain(step, like, target=options.explain), sep="\n")
            continue
        found = jax_mpk.compare(step, drawn(like))
        if not found.agrees:
            raise SystemExit(f"{name}: {found}")
        times = {"mpk_us": found.mpk_us / options.arrays, "xla_us": found.xla_us / options.arrays}
        figures = {key: round(value, 2) for key, value in (times | {"speedup": found.speedup}).items()}
        print(json.dumps({"case": name, "megabytes": options.megabytes} | figures), flush=True)


if __name__ == "__main__":
    main()
