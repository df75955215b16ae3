"""Each way of storing a weight in a byte, against sums that are exact in float32."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.engines import compiled
from support.plans import always_wide, plan_of
from support.tiers import slow

from jax_mpk import runtime


def nibbles(first, second, axis):
    both = jnp.stack([first, second], axis + 1)
    return both.reshape(*both.shape[:axis], -1, *both.shape[axis + 2 :])


def as_int4(raw):
    return lax.bitcast_convert_type(raw, jnp.int4).astype("int8")


# The stored type, the decoding along an axis, and the code that the compiler should recognise.
FORMATS = {
    "int8": ("int8", lambda raw, axis: raw, "Integer"),
    "uint8": ("uint8", lambda raw, axis: raw, "Integer"),
    "uint8 less 127": ("uint8", lambda raw, axis: raw.astype("int32") - 127, "Integer"),
    "e4m3": (jnp.float8_e4m3fn, lambda raw, axis: raw, "E4M3"),
    "low nibble first": ("uint8", lambda raw, axis: nibbles(raw & 15, raw >> 4, axis), "Integer"),
    "high nibble first": (
        "uint8",
        lambda raw, axis: nibbles(raw // 16, raw % 16, axis).astype("int8") - 7,
        "Integer",
    ),
    "signed nibbles": ("int8", lambda raw, axis: nibbles(raw << 4 >> 4, raw >> 4, axis), "Integer"),
    "bitcast nibbles": (
        "uint8",
        lambda raw, axis: nibbles(*jnp.unstack(as_int4(raw), axis=-1), axis),
        "Integer",
    ),
    "squared nibbles": ("uint8", lambda raw, axis: nibbles(raw & 15, raw >> 4, axis) ** 2, "Other"),
}
# Whether memory runs along k, the stored axis that nibbles pair along, and how many inputs share a scale.
LAYOUTS = [
    (True, 1, 0),
    (True, 1, 32),
    (True, 1, 96),
    (True, 1, 192),
    (False, 0, 64),
    (False, 1, 0),
    (False, 1, 96),
]
DEPTH, WIDTH = 576, 160


def product(name, dtype, k_major, axis, span):
    def multiply(x, raw, scales):
        weight = FORMATS[name][1](raw, axis).astype(dtype)
        weight = weight if k_major else weight.T
        if span:
            weight = (weight.reshape(WIDTH, -1, span) * scales[..., None]).reshape(WIDTH, DEPTH)
        return jnp.einsum("mk,nk->mn", x, weight, preferred_element_type="float32")

    return multiply


def operands(name, dtype, rows, k_major, axis, span):
    generator, shape = np.random.default_rng(span), [WIDTH, DEPTH] if k_major else [DEPTH, WIDTH]
    shape[axis] //= 2 if "nibble" in name else 1
    raw = generator.integers(0, 256, shape, np.uint8)
    if name == "e4m3":  # exponents near one another, so that no sum rounds
        raw = raw & 0x9F | 0x20
    scales = 2.0 ** generator.integers(-1, 2, (WIDTH, DEPTH // (span or DEPTH)))
    return (
        generator.integers(-2, 3, (rows, DEPTH)).astype(dtype),
        raw.view(FORMATS[name][0]),
        scales.astype(dtype),
    )


QUICK = [("uint8 less 127", "bfloat16", 1), ("e4m3", "float16", 3), ("high nibble first", "bfloat16", 11)]
QUICK += [("squared nibbles", "float32", 2)]
SLOW = [
    pytest.param(name, dtype, rows, marks=pytest.mark.slow)
    for (name, dtype), rows in zip(
        itertools.product(FORMATS, ["bfloat16", "float16", "float32"]), itertools.cycle([1, 8, 2, 16])
    )
]


@pytest.mark.parametrize(("name", "dtype", "rows"), [*QUICK, *SLOW])
def test_every_layout_streams_and_is_exact(name, dtype, rows):
    check_layouts(name, dtype, rows)


@pytest.mark.parametrize(
    ("name", "dtype", "rows"),
    [
        ("int8", "bfloat16", 64),
        ("high nibble first", "bfloat16", 37),
        slow("e4m3", "float16", 24),
        slow("uint8 less 127", "float16", 50),
        slow("signed nibbles", "float16", 64),
        slow("bitcast nibbles", "bfloat16", 12),
    ],
)
def test_every_layout_is_read_once_for_many_rows(name, dtype, rows):
    calls = check_layouts(name, dtype, rows, always_wide())
    assert all(call.copied and call.row_tiles == 1 for call in calls)


def check_layouts(name, dtype, rows, target=None):
    def products(*arrays):
        return [product(name, dtype, *layout)(*own) for layout, own in zip(LAYOUTS, arrays, strict=True)]

    arrays = [operands(name, jnp.dtype(dtype), rows, *layout) for layout in LAYOUTS]
    stages = plan_of(products, *arrays, target=target or runtime.resolve_target("h100")).schedule.stages
    calls = [stage.call for stage in stages if stage.call]
    assert [call.weights[0].code.kind for call in calls] == [FORMATS[name][2]] * len(LAYOUTS)
    assert all(
        call.whole.format.uses_mma == (dtype != "float32" and FORMATS[name][2] != "Other") for call in calls
    )

    for ours, (k_major, axis, span), (x, raw, scales) in zip(
        compiled(products, target=target)(*arrays), LAYOUTS, arrays, strict=True
    ):
        weight = np.asarray(FORMATS[name][1](raw, axis)).astype(np.float64)
        weight = (weight if k_major else weight.T) * (
            scales.astype(np.float64).repeat(span, 1) if span else 1
        )
        np.testing.assert_array_equal(ours, x.astype(np.float64) @ weight.T)
    return calls


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_float8_pattern_decodes_to_itself(dtype):
    patterns = np.arange(256, dtype=np.uint8)
    weight = np.zeros((256, 64), np.uint8)
    weight[patterns, patterns % 64] = patterns

    def multiply(x, weight):
        return jnp.einsum("k,nk->n", x, weight.astype(dtype), preferred_element_type="float32")

    ours = compiled(multiply)(jnp.ones(64, dtype), weight.view(jnp.float8_e4m3fn))
    np.testing.assert_array_equal(ours, patterns.view(jnp.float8_e4m3fn).astype(np.float32))
