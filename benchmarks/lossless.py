"""Measures lossless packing: a checkpoint's size and escapes, or the tuned step's time with and without it.

    python -m benchmarks.lossless --model HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.lossless qwen3-8b qwen3-8b:8

A row is SHAPE[:BATCH[:POSITION]], as in benchmarks.headline. The last column shows that its random weights
escape as often as trained ones.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from benchmarks.headline import Row, check_step, measure_apart, parse_row, time_step
from jax_mpk.packing import BLOCK, Packed

HEADER = "| Shape | Batch | bfloat16 | Packed | Speed-up | Weights |\n" + "|---" * 6 + "|"


def describe(tree: Any) -> str:
    """Of the tree's packed matrices. A spilled block counts as three escapes, the least that it can have."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Packed))
    packed = [leaf for leaf in leaves if isinstance(leaf, Packed)]
    if not packed:
        return "no matrix gains"
    words = np.concatenate([np.ravel(matrix.escapes) for matrix in packed])
    is_listed, weights = words & 255 > 0, words.size * BLOCK**2
    spilled = np.count_nonzero(words[~is_listed])
    escapes = is_listed.sum() + np.count_nonzero(words[is_listed] >> 16) + 3 * spilled
    bits = 8 * sum(matrix.nbytes for matrix in packed) / weights
    millions = weights / 1e6
    return f"{bits:.2f} bits, {escapes / millions:.0f} escapes and {spilled / millions:.2f} spills a million"


def measure(row: Row) -> str:
    model = row.model
    packed = jax_mpk.megakernel(lambda weights, *state: model.step(jax_mpk.unpack(weights), *state))
    weights, cache = model.random_arrays(drawn_as="float32")
    start = jnp.arange(model.sizes.batch, dtype=jnp.int32), jnp.int32(row.position)
    plain_us = time_step(model.step, "mpk", weights, cache, *start)
    expected = jax.jit(model.forward)(weights, cache, *start)
    leaves, structure = jax.tree.flatten(weights)
    del weights
    for at, leaf in enumerate(leaves):  # the device may have no room for both
        leaves[at] = jax_mpk.pack(leaf)
    weights = structure.unflatten(leaves)
    check_step(model, packed, weights, cache, *start, expected=expected)
    packed_us = time_step(packed, "mpk", weights, cache, *start)
    cells = [row.name, model.sizes.batch, f"{plain_us:,.0f}", f"{packed_us:,.0f}"]
    cells += [f"{plain_us / packed_us:.2f}\N{MULTIPLICATION SIGN}", describe(weights)]
    return f"| {' | '.join(map(str, cells))} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER")
    options = parser.parse_args(argv)
    try:
        rows = list(map(parse_row, options.rows))
    except ValueError as error:
        parser.error(str(error))
    if options.model:
        print(describe(jax_mpk.load(options.model, "bfloat16", quantize="lossless")))
    elif not rows:
        parser.error("name a row or a --model")
    if rows:
        print(HEADER, flush=True)
    for row in rows:
        print(measure_apart(row, measure), flush=True)


if __name__ == "__main__":
    main()
