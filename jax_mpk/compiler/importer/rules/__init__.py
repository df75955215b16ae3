"""The rules, by family. Importing a module enters its rules in the table."""

from jax_mpk.compiler.importer.rules import (
    bits,
    collectives,
    complex_numbers,
    contractions,
    indexing,
    lossless,
    ordering,
    pointwise,
    random,
    reductions,
    views,
)

__all__ = [
    "bits",
    "collectives",
    "complex_numbers",
    "contractions",
    "indexing",
    "lossless",
    "ordering",
    "pointwise",
    "random",
    "reductions",
    "views",
]
