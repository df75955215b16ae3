"""Each way of storing a weight in a byte or a word, against sums that are exact in float32."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.engines import compiled
from support.plans import always_wide, card, on_warpgroups, plan_of
from support.tiers import slow

from jax_mpk import runtime


def nibbles(first, second, axis):
    both = jnp.stack([first, second], axis + 1)
    return both.reshape(*both.shape[:axis], -1, *both.shape[axis + 2 :])


def as_int4(raw):
    return lax.bitcast_convert_type(raw, jnp.int4).astype("int8")


def fields(raw, axis, order, bits=4):
    """The parts of each word, from its fields in this order."""
    shifts = jnp.expand_dims(jnp.array(order, raw.dtype) * bits, [at for at in range(3) if at != axis + 1])
    parts = jnp.expand_dims(raw, axis + 1) >> shifts & 2**bits - 1
    return parts.reshape(*raw.shape[:axis], -1, *raw.shape[axis + 1 :])


def bitcast(raw, axis, dtype):
    parts = jnp.moveaxis(lax.bitcast_convert_type(raw, dtype), -1, axis + 1)
    return parts.reshape(*raw.shape[:axis], -1, *raw.shape[axis + 1 :])


def low_first(raw, axis):
    return nibbles(raw & 15, raw >> 4, axis)


def as_half(raw, axis):
    wide = raw.astype("uint16")
    return lax.bitcast_convert_type(wide >> 7 << 15 | (wide & 127) << 7, "float16")


E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype("float32").ravel()
UNEVEN = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], "int8")
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]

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
    "squared nibbles": ("uint8", lambda raw, axis: low_first(raw, axis) ** 2, "Table"),
    "unlike nibbles": ("uint8", lambda raw, axis: nibbles(raw & 15, raw >> 5, axis), "Other"),
    "nibbles in a table": (
        "uint8",
        lambda raw, axis: jnp.take(UNEVEN, nibbles(raw >> 4, raw & 15, axis)),
        "Table",
    ),
    "e2m1 nibbles in a table": ("uint8", lambda raw, axis: jnp.asarray(E2M1)[low_first(raw, axis)], "E2M1"),
    "bitcast e2m1 nibbles": ("uint8", lambda raw, axis: bitcast(raw, axis, jnp.float4_e2m1fn), "E2M1"),
    "e4m3 as half": ("uint8", as_half, "E4M3AsHalf"),
    "words of nibbles": ("uint32", lambda raw, axis: fields(raw, axis, range(8)), "Integer"),
    "words of shuffled nibbles": ("int32", lambda raw, axis: fields(raw, axis, AWQ_ORDER) - 8, "Integer"),
    "words of nibbles in a table": (
        "int32",
        lambda raw, axis: jnp.asarray(UNEVEN)[fields(raw, axis, range(8))],
        "Table",
    ),
    "words of bytes": ("int32", lambda raw, axis: fields(raw, axis, [2, 0, 3, 1], 8) - 128, "Integer"),
    "bitcast words": ("uint32", lambda raw, axis: bitcast(raw, axis, "int8"), "Integer"),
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


# From the levels [out, groups, span], each group's scale and its zero point.
CENTRINGS = {
    "none": lambda levels, scales, zeros: levels * scales,
    "before": lambda levels, scales, zeros: (levels - zeros.astype(levels.dtype)) * scales,
    "by a nibble": lambda levels, scales, zeros: (levels - (zeros & 15).astype(levels.dtype)) * scales,
    "after": lambda levels, scales, zeros: levels * scales + zeros.astype(levels.dtype) / 4,
}


def weight_of(name, dtype, centring, layout, raw, scales, zeros):
    k_major, axis, span = layout
    weight = FORMATS[name][1](raw, axis).astype(dtype)
    weight = weight if k_major else weight.T
    if not span and centring == "none":
        return weight
    groups = weight.reshape(WIDTH, -1, span or DEPTH)
    return CENTRINGS[centring](groups, scales.astype(dtype)[..., None], zeros[..., None]).reshape(
        WIDTH, DEPTH
    )


def product(name, dtype, centring, layout):
    def multiply(x, *stored):
        weight = weight_of(name, dtype, centring, layout, *stored)
        return jnp.einsum("mk,nk->mn", x, weight, preferred_element_type="float32")

    return multiply


def operands(name, dtype, rows, k_major, axis, span):
    generator, shape = np.random.default_rng(span), [WIDTH, DEPTH] if k_major else [DEPTH, WIDTH]
    stored = np.dtype(FORMATS[name][0])
    shape[axis] //= stored.itemsize * (2 if "nibble" in name else 1)
    raw = generator.integers(0, 256, (shape[0], shape[1] * stored.itemsize), np.uint8)
    if name.startswith("e4m3"):  # exponents near one another, so that no sum rounds
        raw = raw & 0x9F | 0x20
    scales = 2.0 ** generator.integers(-1, 2, (WIDTH, DEPTH // (span or DEPTH)))
    return (
        generator.integers(-2, 3, (rows, DEPTH)).astype(dtype),
        raw.view(FORMATS[name][0]),
        scales.astype(dtype),
        generator.integers(0, 16, scales.shape, np.uint8),
    )


QUICK = [("uint8 less 127", "bfloat16", 1), ("e4m3", "float16", 3), ("high nibble first", "bfloat16", 11)]
QUICK += [("unlike nibbles", "float32", 2), ("e2m1 nibbles in a table", "bfloat16", 1)]
QUICK += [("words of shuffled nibbles", "float16", 2)]
DTYPES = ["bfloat16", "float16", "float32"]
# Integers and float8 in a byte meet every dtype, and the later formats take turns.
PAIRS = [*itertools.product(list(FORMATS)[:8], DTYPES), *zip(list(FORMATS)[8:], itertools.cycle(DTYPES))]
SLOW = [slow(*pair, rows) for pair, rows in zip(PAIRS, itertools.cycle([1, 8, 2, 16]))]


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
        slow("bitcast e2m1 nibbles", "bfloat16", 32),
        slow("words of nibbles in a table", "float16", 20),
    ],
)
def test_every_layout_is_read_once_for_many_rows(name, dtype, rows):
    calls = check_layouts(name, dtype, rows, always_wide())
    assert all(call.copied and call.row_tiles == 1 for call in calls)


@pytest.mark.parametrize(
    ("name", "dtype", "centring", "rows"),
    [
        ("words of nibbles", "bfloat16", "before", 2),
        ("signed nibbles", "float16", "after", 40),
        slow("words of shuffled nibbles", "bfloat16", "before", 64),
        slow("low nibble first", "float32", "before", 3),
        slow("words of bytes", "float32", "after", 1),
        slow("uint8", "bfloat16", "before", 16),
        slow("nibbles in a table", "bfloat16", "after", 1),
    ],
)
def test_zero_points(name, dtype, centring, rows):
    calls = check_layouts(name, dtype, rows, always_wide() if rows > 16 else None, centring)
    assert {call.whole.format.zeros for call in calls} == {f"{centring}_scale"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "centring", "dtype", "rows"),
    [
        (*case, dtype, rows) if case[0] in ("e4m3", "low nibble first") else slow(*case, dtype, rows)
        for case, dtype, rows in zip(
            [(name, "none") for name in FORMATS if name != "unlike nibbles"]
            + [
                (name, "by a nibble")
                for name in ("words of shuffled nibbles", "words of nibbles", "signed nibbles")
            ],
            itertools.cycle(["bfloat16", "float16"]),
            itertools.cycle([256, 16, 100, 64, 40]),
        )
    ],
)
def test_every_layout_is_decoded_once_for_warpgroups(name, centring, dtype, rows):
    calls = check_layouts(name, dtype, rows, on_warpgroups(card(workers=2)), centring)
    assert all(call.tiling.batches for call in calls)


@pytest.mark.slow
@pytest.mark.cuda
def test_weights_that_a_zero_point_could_round_stay_off_warpgroups():
    """-8 less a byte may be -263, which bfloat16 does not hold."""
    target = on_warpgroups(card(workers=2))
    calls = check_layouts("words of shuffled nibbles", "bfloat16", 64, target, "before")
    assert not any(call.tiling.batches for call in calls)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "dtype", "rows", "target"),
    [
        ("bitcast e2m1 nibbles", "bfloat16", 2, card),
        slow("bitcast e2m1 nibbles", "float32", 1, card),
        slow("bitcast e2m1 nibbles", "float16", 24, always_wide),
        slow("bitcast e2m1 nibbles", "bfloat16", 80, on_warpgroups),
        slow("words of nibbles", "bfloat16", 5, card),
        slow("int8", "float16", 9, on_warpgroups),
        slow("int8", "bfloat16", 1, card),
    ],
)
def test_scales_for_every_sixteen(name, dtype, rows, target):
    check_layouts(name, dtype, rows, target(), layouts=[(True, 1, 16), (False, 0, 16), (False, 1, 48)])


def calls_of(function, *arrays, target=None):
    stages = plan_of(function, *arrays, target=target or runtime.resolve_target("h100")).schedule.stages
    return [stage.call for stage in stages if stage.call]


def check_layouts(name, dtype, rows, target=None, centring="none", layouts=LAYOUTS):
    def products(*arrays):
        return [
            product(name, dtype, centring, layout)(*own) for layout, own in zip(layouts, arrays, strict=True)
        ]

    arrays = [operands(name, jnp.dtype(dtype), rows, *layout) for layout in layouts]
    calls = calls_of(products, *arrays, target=target)
    assert [call.weights[0].code.kind for call in calls] == [FORMATS[name][2]] * len(layouts)
    has_16_bits = dtype != "float32" or rows > 8  # as three terms each
    assert all(call.whole.format.uses_mma == (has_16_bits and FORMATS[name][2] != "Other") for call in calls)

    results = compiled(products, target=target)(*arrays)
    for ours, layout, (x, *stored) in zip(results, layouts, arrays, strict=True):
        weight = np.asarray(
            weight_of(name, "float32", centring, layout, *map(jnp.asarray, stored)), np.float64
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


def test_narrow_float_types_decode_to_themselves():
    patterns = np.arange(256, dtype=np.uint8)
    fours, powers = (patterns % 16).view(jnp.float4_e2m1fn), patterns.view(jnp.float8_e8m0fnu)

    def widen(fours, powers, raw):
        cast = lax.bitcast_convert_type(raw, jnp.float8_e8m0fnu)
        return [each.astype("float32") for each in (fours.reshape(16, 16).T, powers, cast)]

    expected = [each.astype(np.float32) for each in (fours.reshape(16, 16).T, powers, powers)]
    for ours, theirs in zip(compiled(widen)(fours, powers, patterns), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_arguments_of_float4_with_powers_of_two_for_scales_stream():
    generator = np.random.default_rng(0)
    values = generator.integers(0, 16, (WIDTH, DEPTH // 32, 32), np.uint8).view(jnp.float4_e2m1fn)
    scales = generator.integers(126, 129, (WIDTH, DEPTH // 32, 1), np.uint8).view(jnp.float8_e8m0fnu)
    x = generator.integers(-2, 3, DEPTH).astype(jnp.bfloat16)

    def multiply(x, values, scales):
        weight = (values.astype(x.dtype) * scales.astype(x.dtype)).reshape(WIDTH, DEPTH)
        return jnp.dot(weight, x, preferred_element_type="float32")

    (call,) = calls_of(multiply, x, values, scales)
    assert call.weights[0].code.kind == "E2M1" and call.whole.format.uses_mma
    weight = (values.astype(float) * scales.astype(float)).reshape(WIDTH, DEPTH)
    np.testing.assert_array_equal(compiled(multiply)(x, values, scales), weight @ x.astype(float))


@pytest.mark.parametrize(
    ("levels", "is_fast"),
    [
        (lambda raw, zeros: fields(raw, 1, range(8)) - (zeros.astype("int32") & 15) - 1, True),
        (lambda raw, zeros: fields(raw, 1, range(8)).astype("int8") - (zeros & 15).astype("int8"), True),
        (lambda raw, zeros: fields(raw, 1, range(8)).astype("uint8") - zeros, False),  # it wraps
        (lambda raw, zeros: fields(raw, 1, range(8)) - zeros.astype("int32") * 77, False),  # it rounds
    ],
)
def test_integer_zero_points_use_tensor_cores_only_if_the_difference_is_exact(levels, is_fast):
    generator = np.random.default_rng(0)
    raw = generator.integers(-(2**31), 2**31, (WIDTH, 16), np.int32)
    zeros = generator.integers(0, 256, (WIDTH, 1), np.uint8)
    x = generator.integers(-2, 3, 128).astype(jnp.bfloat16)

    def multiply(x, raw, zeros):
        return jnp.dot(levels(raw, zeros).astype(x.dtype), x, preferred_element_type="float32")

    assert any(call.whole.format.uses_mma for call in calls_of(multiply, x, raw, zeros)) == is_fast
    weight = np.asarray(levels(jnp.asarray(raw), zeros).astype(x.dtype), float)
    np.testing.assert_array_equal(compiled(multiply)(x, raw, zeros), weight @ x.astype(float))


def test_a_table_of_float32_is_rounded_in_place_of_the_scaled_weights():
    generator, table = np.random.default_rng(0), np.linspace(-1, 1, 16, dtype="f") ** 3
    raw, scales = (
        generator.integers(0, 256, (WIDTH, DEPTH // 2), np.uint8),
        generator.random((WIDTH, 9, 1), "f"),
    )
    x = generator.standard_normal(DEPTH).astype(jnp.bfloat16)

    def multiply(x, raw, scales):
        weight = jnp.asarray(table)[low_first(raw, 1)].reshape(WIDTH, 9, -1) * scales
        return weight.astype(x.dtype).reshape(WIDTH, DEPTH) @ x

    (call,) = calls_of(multiply, x, raw, scales)
    assert call.whole.format.uses_mma
    exact = multiply(x.astype("f"), raw, scales)
    ours, xla = (np.linalg.norm(run(x, raw, scales) - exact) for run in (compiled(multiply), multiply))
    assert ours <= 2 * xla


def test_a_part_that_reads_two_fields_of_a_word_is_not_taken_for_an_integer():
    def multiply(x, raw):
        levels = fields(raw, 1, range(8)) + jnp.repeat(raw >> 31, 8, 1)
        return levels.astype(x.dtype) @ x

    (call,) = calls_of(multiply, jnp.ones(DEPTH, "bfloat16"), jnp.ones((WIDTH, DEPTH // 8), "uint32"))
    assert call.weights[0].code.kind == "Other"
