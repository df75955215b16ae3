"""The ways in which real models spell a decode step, and the arrays that each way needs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

# The first of each is the default.
CHOICES: dict[str, tuple[str, ...]] = {
    "norm": (
        "product",
        "square",
        "power",
        "gain_first",
        "one_plus_gain",
        "dot_gain",
        "layer",
        "layer_moments",
    ),
    "rotary": ("split", "slice", "negate", "interleaved", "partial", "complex"),
    "angles": ("product", "dot", "division", "table", "corrected"),
    "grouping": ("reshape", "repeat"),
    "mask": ("iota", "window", "ring", "segments", "table", "argument"),
    "masking": ("select", "select_huge", "select_lowest", "bias", "bias_lowest"),
    "softmax": ("last_axis", "first_axis", "soft_cap", "sinks", "two_caches"),
    "write": ("slice", "scatter", "where"),
    # Layer, batch, slot, key-value head, head dimension.
    "cache_layout": ("bksd", "bskd", "lbskd", "lskbd"),
    "cache_type": ("same", "float32_keys", "int8"),
    "position": ("shared", "per_row", "counters"),
    "weights": ("in_out", "out_in", "left", "heads_last", "heads_first", "fused", "interleaved"),
    "weight_source": ("argument", "closed_over"),
    "dtypes": ("same", "converted", "mixed", "int8"),
    "stacking": ("loop", "scan", "transposed_scan"),
    "wrapper": ("none", "jit", "nested", "shard_map", "constraint", "explicit", "passthrough"),
    "embedding": ("in_bounds", "fill"),
    "block": ("serial", "parallel"),
    "biases": ("none", "all"),
}


class Form:
    """One choice for each key of CHOICES, read as an attribute."""

    def __init__(self, **chosen: str) -> None:
        for part, choice in chosen.items():
            if choice not in CHOICES.get(part, ()):
                raise ValueError(f"{part}={choice} is not a spelling. The choices are {CHOICES}.")
        self.chosen = chosen

    def __getattr__(self, part: str) -> str:
        if part not in CHOICES:
            raise AttributeError(part)
        return self.chosen.get(part, CHOICES[part][0])

    def __str__(self) -> str:
        return ",".join(f"{part}={choice}" for part, choice in self.chosen.items()) or "default"

    @classmethod
    def parse(cls, text: str) -> "Form":
        return cls() if text == "default" else cls(**dict(item.split("=") for item in text.split(",")))


def single_forms() -> list[Form]:
    """The default, and each departure from it alone."""
    return [Form(), *(Form(**{part: choice}) for part, choices in CHOICES.items() for choice in choices[1:])]


def combined_forms() -> list[Form]:
    """The fewest forms that between them make every choice. Offsets vary which choices meet."""
    return [
        Form(
            **{
                part: choices[(n + shift) % len(choices)]
                for shift, (part, choices) in enumerate(CHOICES.items())
            }
        )
        for n in range(max(map(len, CHOICES.values())))
    ]


@dataclass(frozen=True)
class Sizes:
    """The defaults are Llama-3.2-1B's."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 64
    mlp_width: int = 8192
    vocabulary: int = 128256
    batch: int = 1
    capacity: int = 8192

    def replace(self, **changes: int) -> "Sizes":
        return dataclasses.replace(self, **changes)


# Makes a random array, given its shape, its type, and its elements' mean and standard deviation.
Draw = Callable[[tuple[int, ...], Any, float, float], Any]

# Each weight's axes: width, heads, key-value heads, head dimension, MLP width, and a pair.
# Axes in brackets are stored as one.
_FLAT = {"q": "m(hd)", "k": "m(kd)", "v": "m(kd)", "out": "(hd)m", "gate": "mf", "up": "mf", "down": "fm"}
_TRANSPOSED = {
    "q": "(hd)m",
    "k": "(kd)m",
    "v": "(kd)m",
    "out": "m(hd)",
    "gate": "fm",
    "up": "fm",
    "down": "mf",
}
WEIGHT_AXES = {
    "in_out": _FLAT,
    "out_in": _TRANSPOSED,
    "left": _TRANSPOSED,
    "heads_last": _FLAT | {"q": "mhd", "k": "mkd", "v": "mkd", "out": "hdm"},
    "heads_first": {"q": "hmd", "kv": "pkmd", "out": "hdm", "gate_up": "pfm", "down": "fm"},
    "fused": {"qkv": "(ad)m", "out": "m(hd)", "gate_up": "(pf)m", "down": "mf"},
    "interleaved": {"qkv": "m(ad)", "out": "(hd)m", "gate_up": "m(fp)", "down": "fm"},
}
CONTRACTED = {"out": "hd", "down": "f"}  # every other weight contracts the width


def axis_sizes(sizes: Sizes) -> dict[str, int]:
    return {
        **{
            "m": sizes.width,
            "h": sizes.heads,
            "k": sizes.kv_heads,
            "d": sizes.head_size,
            "f": sizes.mlp_width,
        },
        **{
            "p": 2,
            "a": sizes.heads + 2 * sizes.kv_heads,
            "l": sizes.layers,
            "b": sizes.batch,
            "s": sizes.capacity,
        },
    }


def groups(axes: str) -> list[str]:
    """The letters of each stored axis."""
    before, _, rest = axes.partition("(")
    inside, _, after = rest.partition(")")
    return [*before, *([inside] if inside else []), *after]


def random_weights(form: Form, sizes: Sizes, dtype: Any, draw: Draw) -> dict[str, Any]:
    size_of = axis_sizes(sizes)

    def shape(axes: list[str]) -> tuple[int, ...]:
        return tuple(int(np.prod([size_of[letter] for letter in group])) for group in axes)

    def norm(name: str, lead: tuple[int, ...]) -> dict[str, Any]:
        arrays = {name: draw((*lead, sizes.width), dtype, float(form.norm != "one_plus_gain"), 0.1)}
        if form.norm.startswith("layer"):
            arrays[f"{name}_shift"] = draw((*lead, sizes.width), dtype, 0, 0.1)
        return arrays

    def layer(lead: tuple[int, ...]) -> dict[str, Any]:
        arrays = norm("attention_norm", lead) | norm("mlp_norm", lead)
        for name, axes in WEIGHT_AXES[form.weights].items():
            contracted, stored = CONTRACTED.get(name, "m"), shape(groups(axes))
            outputs = shape([group for group in groups(axes) if group[0] not in contracted])
            spread = shape([contracted])[0] ** -0.5
            stored = (
                (stored[0], *lead, *stored[1:]) if form.stacking == "transposed_scan" else (*lead, *stored)
            )
            if form.dtypes == "int8":
                arrays[name] = draw(stored, jnp.int8, 0, 30)
                arrays[f"{name}_scale"] = draw((*lead, *outputs), dtype, spread / 30, spread / 300)
            else:
                arrays[name] = draw(stored, dtype, 0, spread)
            if form.biases == "all":
                arrays[f"{name}_bias"] = draw((*lead, *outputs), dtype, 0, 0.1)
        if form.softmax == "sinks":
            arrays["sinks"] = draw((*lead, sizes.heads), dtype, 1, 1)
        return arrays

    layers = [layer(()) for _ in range(sizes.layers)] if form.stacking == "loop" else layer((sizes.layers,))
    return {"embedding": draw((sizes.vocabulary, sizes.width), dtype, 0, 0.1), "layers": layers} | norm(
        "norm", ()
    )


def random_cache(form: Form, sizes: Sizes, dtype: Any, draw: Draw, position: int) -> dict[str, Any]:
    """Every slot is random, those past `position` too, so that a wrong mask shows."""
    size_of = axis_sizes(sizes)
    is_stacked = form.stacking != "loop" or "l" in form.cache_layout
    lead = (sizes.layers,) if is_stacked else ()
    shape = (*lead, *(size_of[letter] for letter in form.cache_layout.removeprefix("l")))
    names = ["keys", "values", *(["prompt_keys", "prompt_values"] if form.softmax == "two_caches" else [])]

    def layer() -> dict[str, Any]:
        arrays = {}
        for name in names:
            if form.cache_type == "int8":
                arrays[name] = draw(shape, jnp.int8, 0, 30)
                arrays[f"{name}_scale"] = draw((*shape[:-1], 1), dtype, 1 / 30, 1 / 300)
            else:
                is_wide = form.cache_type == "float32_keys" and name.endswith("keys")
                arrays[name] = draw(shape, jnp.float32 if is_wide else dtype, 0, 1)
        return arrays | (
            {"counter": np.full(lead, position, np.int32)} if form.position == "counters" else {}
        )

    cache: dict[str, Any] = {"layers": layer() if is_stacked else [layer() for _ in range(sizes.layers)]}
    prompt = position // 2 if form.softmax == "two_caches" else 0
    if form.softmax == "two_caches":
        cache["prompt_length"] = np.int32(prompt)
    if form.mask == "segments":
        written = np.arange(sizes.capacity) < position - prompt
        cache["segments"] = np.tile(written.astype(np.int32), (sizes.batch, 1))
    return cache
