"""Seeded random programs over the supported primitives.

Values stay near 1, and no choice depends on a computed float, so every program is well conditioned.
"""

import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.comparison import assert_correct, in_float32, under_xla
from support.scalar_cases import ARITHMETIC, BITWISE, COMPARISONS, FLOAT_FUNCTIONS, ROUNDINGS, SHIFTS
from support.surroundings import draw, surround

_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 64)
_WIDTHS = (1, 6, 31, 48, 64, 129, 200, 256, 515)
_LARGEST = 40_000
_ON_NUMBERS = [lax.neg, lax.abs, lax.sign, lax.square, *ARITHMETIC, *COMPARISONS]
_ON_INTEGERS = [*_ON_NUMBERS, *BITWISE, *SHIFTS, lax.bitwise_not, lax.clz, lax.population_count]
_ON_FLOATS = [*_ON_NUMBERS, *ROUNDINGS, *FLOAT_FUNCTIONS, lax.lgamma, lax.atan2, lax.pow, lax.reciprocal]
_BINARY = [*ARITHMETIC, *COMPARISONS, *BITWISE, *SHIFTS, lax.atan2, lax.pow]


def campaign_seeds():
    """The seeds of a long run: JAX_MPK_SEEDS is "first:stop"."""
    return range(*map(int, os.environ.get("JAX_MPK_SEEDS", "1000:1200").split(":")))


class _Builder:
    """Makes the same choices each time that it is traced. `fetch` supplies each further argument."""

    def __init__(self, seed, states, fetch, ranks):
        self.random, self.fetch, self.ranks = random.Random(seed), fetch, ranks
        self.states = list(states)
        self.values = [*states, fetch(self.shape(), "normal")]

    def shape(self):
        return _shape(self.random)

    def pick(self):
        """Mostly a recent value, so that chains grow deep; any other may be an updated state's old self."""
        x = self.random.choice(self.values[-2:] if self.random.random() < 0.6 else self.values)
        return x if x.ndim else x[None]

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def fitted(self, shape):
        """Some value, cut, repeated and folded into `shape`."""
        flat, size = self.pick().ravel(), math.prod(shape)
        if flat.size < size:
            return jnp.tile(flat, -(-size // flat.size))[:size].reshape(shape)
        start = self.random.randint(0, flat.size - size)
        return flat[start : start + size].reshape(shape)

    def view(self):
        x = self.pick()
        for _ in range(self.random.randint(1, 3)):
            axis, kind = self.axis(x), self.random.randrange(6)
            if kind == 0:
                x = x.transpose(self.random.sample(range(x.ndim), x.ndim))
            elif kind == 1:
                first = self.random.choice([n for n in range(1, 65) if x.size % n == 0])
                x = x.reshape(self.random.choice([(first, -1), (-1, first), (-1, 1, first)]))
            elif kind == 2:
                start = self.random.randrange(-(-x.shape[axis] // 2))
                x = lax.slice_in_dim(x, start, None, self.random.randint(1, 3), axis)
            elif kind == 3:
                x = jnp.flip(x, axis)
            elif kind == 4:
                x = jnp.repeat(x, 2, axis)
            else:
                x = jnp.roll(x, self.random.randint(-3, 3), axis)
        return x

    def assemble(self):
        x = self.pick()
        axis = self.axis(x)
        if self.random.random() < 0.3:
            edges = (self.random.randint(0, 2), self.random.randint(0, 3), self.random.randint(0, 1))
            return lax.pad(
                x, jnp.asarray(0.5, x.dtype), [edges if d == axis else (0, 0, 0) for d in range(x.ndim)]
            )
        other = self.fitted(x.shape)
        return jnp.stack([x, other], axis) if x.ndim < 3 else jnp.concatenate([other, x, -other], axis)

    def unary(self):
        functions = [jnp.tanh, jnp.sin, jax.nn.silu, jax.nn.gelu, jax.nn.softplus, jnp.abs, jax.nn.relu]
        return self.random.choice([*functions, lambda x: lax.rsqrt(x * x + 1)])(self.pick()) + 0.25

    def binary(self):
        x = self.pick()
        shape = tuple(size if self.random.random() < 0.7 else 1 for size in x.shape)
        y = self.fitted(shape) if self.random.random() < 0.7 else self.fetch(shape, "normal")
        return self.random.choice([x * 0.75 + y * 0.5, x * jnp.tanh(y), jnp.maximum(x, y), x / (y * y + 1)])

    def masked(self):
        x = self.pick()
        axis = self.axis(x)
        ramp, limit = lax.broadcasted_iota("int32", x.shape, axis), self.fetch((), x.shape[axis])
        condition = self.random.choice([ramp <= limit, ramp == limit, (ramp + limit) % 3 == 0])
        return jnp.where(condition, x, self.fitted(x.shape) * 0.5)

    def reduce(self):
        x = self.pick()
        axis, kind = self.axis(x), self.random.randrange(7)
        if kind < 3:
            axes = self.random.sample(range(x.ndim), self.random.randint(1, min(2, x.ndim)))
            return (jnp.mean, jnp.max, jnp.min)[kind](x, axes, keepdims=self.random.random() < 0.5)
        if kind == 3:
            return x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 0.1)
        if kind == 4:
            return jnp.tanh(jax.nn.softmax(x, axis) * x.shape[axis])
        if kind == 5:
            return lax.cumsum(x / x.shape[axis], axis, self.random.random() < 0.5) + 0.5
        return (
            jnp.sort(x, axis)
            if self.random.random() < 0.5
            else lax.top_k(x, min(3, x.shape[axis]), axis=axis)[0]
        )

    def rank(self):
        """Along an axis as long as any. Positions come only from arguments, which no rounding reorders."""
        shape = self.random.choice((1, 1, 3)), self.random.choice((256, 257, 515, 2304, 2305, 7001, 13_000))
        x, k = self.fitted(shape), self.random.choice((3, 16, 17, 50, 256, shape[1] // 2))
        kind = self.random.randrange(4)
        if kind < 2:
            return lax.top_k(x, k)[0] if kind else jnp.sort(x)
        keys = self.fetch(shape, self.random.choice((3, 1000, 2**30)))
        return jnp.take_along_axis(x, jnp.argsort(keys) if kind == 2 else lax.top_k(keys, k)[1], 1)

    def scatter(self):
        """Of many rows, mostly into a donated state. Rows that assign to one place agree on its value."""
        which = self.random.randrange(len(self.states)) if self.random.random() < 0.7 else None
        x = self.pick() if which is None else self.states[which]
        flat = x.reshape(self.random.choice([(-1,), (-1, x.shape[-1]), x.shape]))
        op, rows = self.random.choice(("set", "add", "min", "max")), self.random.choice((5, 33, 40, 300))
        ids = self.fetch((rows if rows * flat[0].size <= _LARGEST else 33,), len(flat))
        if op == "set":
            new = self.random.choice([flat, self.fitted(flat.shape)]).at[ids].get(mode="clip") * 0.5
        else:
            new = self.fitted((len(ids), *flat.shape[1:])) * (min(1, len(flat) / rows) if op == "add" else 1)
        x = getattr(flat.at[ids], op)(new).reshape(x.shape)
        if which is not None:
            self.states[which] = x
        return x

    def matmul(self):
        x, width = self.pick(), self.random.choice(_WIDTHS)
        if x.shape[-1] < 32 and self.random.random() < 0.6:
            x = self.fitted((self.random.choice((1, 1, 2, 3, 9)), self.random.choice(_WIDTHS[2:])))
        depth, kind = x.shape[-1], self.random.randrange(5)
        if depth > 1024:
            return x.mean(-1)
        if kind == 0:
            y = x @ self.fetch((depth, width), "normal")
        elif kind == 1:
            y = x @ self.fetch((width, depth), "normal").T
        elif kind == 2:
            y = x @ self.fetch((2, width + 1, depth + 3), "normal")[1, 1:, 3:].T
        elif kind == 3:
            y = jnp.einsum(
                "...k,enk->...en", x, self.fetch((3, width, depth), "normal")[self.fetch((2,), 3)]
            ).mean(-2)
        else:
            y = x @ jnp.tanh(self.fitted((depth, min(width, 31)))) * depth**-0.5
        return y * depth**-0.5

    def attend(self):
        cache = self.random.choice(self.states)
        keys = cache.reshape(-1, cache.shape[-1])
        scores = self.fitted((2, keys.shape[1])) @ keys.T * keys.shape[1] ** -0.5
        visible = jnp.arange(len(keys)) <= self.fetch((), len(keys))
        return jax.nn.softmax(jnp.where(visible, scores, -1e4)) @ keys + 0.5

    def read(self):
        x = self.pick()
        axis, kind = self.axis(x), self.random.randrange(3)
        size = x.shape[axis]
        if kind == 0:
            return lax.dynamic_slice_in_dim(x, self.fetch((), size), self.random.randint(1, size), axis)
        if kind == 1:
            return jnp.take(x, self.fetch((3,), size), axis, mode="fill", fill_value=0.5)
        return jnp.take(x, self.fetch((2, size), "normal").argmax(1), axis, mode="clip")

    def computed(self, shape, size, depth=3):
        """Indices made from positions alone, as a relative-position bias's are. Some are out of range."""
        choose, number = self.random.choice, self.random.randint(1, size)
        if depth == 0 or self.random.random() < 0.15:
            return lax.broadcasted_iota("int32", shape, self.random.randrange(len(shape)))
        i = self.computed(shape, size, depth - 1)

        def other():
            return self.computed(shape, size, depth - 1)

        return choose([
            lambda: i - other(),
            lambda: i * choose((-1, 2, 3)) + number,
            lambda: i * other() % number,
            lambda: (i - number) // choose((2, 3, 8)),
            lambda: jnp.clip(i - other(), -number, number) + number,
            lambda: choose((jnp.minimum, jnp.maximum))(i, choose((number, other()))),
            lambda: abs(i - number),
            lambda: choose((jnp.bitwise_and, jnp.bitwise_xor, jnp.bitwise_or))(i, number),
            lambda: choose((jnp.left_shift, jnp.right_shift))(i, choose((1, 2))),
            lambda: jnp.where(i < number, i, other() // 2),
            lambda: (i * 0.375).astype("int32"),
            lambda: 32 - lax.clz(i),
            lambda: i.astype(choose(("int8", "uint8", "int16"))).astype("int32"),
            lambda: i + self.fetch((), size),
        ])()  # fmt: skip

    def look_up(self):
        """A gather or a scatter by computed indices: of a value, of a matrix or of attention's cache."""
        x, kind = self.pick(), self.random.randrange(6)
        axis, mode = self.axis(x), self.random.choice(("clip", "fill"))
        shape = tuple(self.random.choice(_SIZES) for _ in range(self.random.randint(1, 2)))
        if kind == 0:
            return jnp.take_along_axis(x, self.computed(x.shape, x.shape[axis]), axis, mode="clip")
        if kind == 1:
            return x.ravel().at[self.computed(shape, x.size)].max(self.fitted(shape)).reshape(x.shape)
        if kind == 2:
            matrix, depth = self.fetch((200, 256), "normal"), self.random.choice((64, 256))
            rows = jnp.take(matrix, self.computed((depth,), 200), axis % 2, mode="clip")
            return self.fitted((2, len(rows))) @ rows * len(rows) ** -0.5
        if kind == 3:
            keys = self.fetch((self.random.choice((33, 256)), 64), "normal")
            bias = self.fetch((32,), "normal")[self.computed((4, len(keys)), 32)]
            return jax.nn.softmax(self.fitted((4, 64)) @ keys.T / 8 + bias) @ keys + 0.5
        fill = {"fill_value": 0.5} if mode == "fill" else {}
        return jnp.take(x, self.computed(shape, x.shape[axis]), axis, mode=mode, **fill)

    def padding(self):
        """A pointwise primitive on padded arguments. What is not finite becomes a number of its own."""
        choose, size, length = self.random.choice, self.random.randint(1, 5), self.random.choice((40, 300))
        on_integers = self.random.random() < 0.3
        function = choose(_ON_INTEGERS if on_integers else _ON_FLOATS)
        fills = (0, 0, 0, 1, -1) if on_integers else (0, 0, 0, 1, -1, np.inf, -np.inf, np.nan)

        def padded():
            x = self.fetch((size, 3), 9) if on_integers else self.fetch((size, 3), 3) / 4 + 0.125
            low = choose((0, 0, 2))
            return jnp.pad(x, ((low, length - low - size), (0, 0)), constant_values=choose(fills))

        y = function(*(padded() for _ in range(1 + (function in _BINARY)))).astype("float32")
        if self.random.random() < 0.5:
            y = jnp.nan_to_num(y, nan=0.75, posinf=1.5, neginf=-1.25)
        y = choose([y[-2:], y[: size + 4], y.sum(0), y.max(0), y.min(0)])
        return (jnp.tanh(jnp.nan_to_num(y, nan=3, posinf=5, neginf=-5) / 4) + 2).astype(self.states[0].dtype)

    def update(self):
        """Mostly of a donated state. Its old value stays among those that later steps read."""
        which = self.random.randrange(len(self.states)) if self.random.random() < 0.8 else None
        x = self.pick() if which is None else self.states[which]
        axis, kind = self.axis(x), self.random.randrange(6)
        before, rest = (slice(None),) * axis, x.shape[:axis] + x.shape[axis + 1 :]
        if kind < 2:
            window = [self.random.choice([1, size, self.random.randint(1, size)]) for size in x.shape]
            starts = [self.fetch((), size) if self.random.random() < 0.7 else 0 for size in x.shape]
            x = lax.dynamic_update_slice(x, self.fitted(window), starts)
        elif kind == 2:
            x = x.at[(*before, self.fetch((), x.shape[axis]))].set(self.fitted(rest))
        elif kind == 3 and x.ndim > 1:
            x = x.at[jnp.arange(len(x)), self.fetch((len(x),), x.shape[1])].set(
                self.fitted((len(x), *x.shape[2:]))
            )
        elif kind == 4:
            x = x.at[self.fetch((3,), len(x))].add(self.fitted((3, *x.shape[1:])) * 0.5)
        else:
            here = lax.broadcasted_iota("int32", x.shape, axis) == self.fetch((), x.shape[axis])
            x = jnp.where(here, jnp.expand_dims(self.fitted(rest), axis), x)
        if which is not None:
            self.states[which] = x
        return x

    def scan(self):
        rows = self.fitted((3, self.random.choice(_SIZES)))
        last, history = lax.scan(lambda h, row: (jnp.tanh(h * 0.5 + row), h), rows[0], rows)
        return history + last

    def exchange(self):
        x, ranks = self.pick(), self.ranks
        axis, ring = self.axis(x), [(rank, (rank + 1) % ranks) for rank in range(ranks)]
        own = lax.axis_index("r")
        return self.random.choice([
            lambda: lax.pmean(x, "r"),
            lambda: x * 0.5 + lax.psum(x, "r") / ranks,
            lambda: lax.pmax(x, "r"),
            lambda: lax.all_gather(x, "r", axis=axis),
            lambda: lax.all_gather(x, "r", axis=axis, tiled=True),
            lambda: lax.ppermute(x, "r", ring),
            lambda: lax.psum_scatter(self.fitted((ranks, *x.shape)), "r") / ranks,
            lambda: lax.all_to_all(self.fitted((*x.shape, ranks)), "r", x.ndim, axis),
            lambda: lax.dynamic_index_in_dim(x, own, axis),
        ])()  # fmt: skip

    def run(self, only=()):
        moves = [self.view, self.matmul, self.update] * 2 + [
            self.assemble,
            self.unary,
            self.binary,
            self.masked,
        ]
        moves += [self.reduce, self.reduce, self.attend, self.read, self.scan, self.rank, self.scatter]
        moves += [self.look_up, self.padding] * 2
        moves += [self.exchange] * 6 * (self.ranks > 1)
        moves = [getattr(self, name) for name in only] or moves
        for _ in range(self.random.randint(6, 18)):
            value = self.random.choice(moves)()
            if value.size <= _LARGEST and value.ndim <= 4:
                self.values.append(value)
        results = self.values[1:] if only else [*self.random.sample(self.values, 2), *self.values[-2:]]
        # A lone sum may come out near zero, where no relative error is meaningful.
        return self.states, [x if x.size > 16 else abs(x) + 1 for x in results]


def _shape(chooser):
    while True:
        shape = tuple(chooser.choice(_SIZES) for _ in range(chooser.randint(1, 3)))
        shape = (*shape[:-1], chooser.choice(_WIDTHS)) if chooser.random() < 0.3 else shape
        if 16 < math.prod(shape) <= _LARGEST // 2:
            return shape


def random_program(seed, ranks=1, only=()):
    """`program(states, arguments) -> (states, results)`, and NumPy arguments for it. Ranks lie along "r".

    With the names of `only` some moves, it returns the value of each.
    """
    chooser, generator = random.Random(-1 - seed), np.random.default_rng(seed)
    dtype = chooser.choice([np.float32] * 4 + [jnp.bfloat16, np.float16])
    states = [generator.normal(size=_shape(chooser)).astype(dtype) for _ in range(chooser.randint(1, 2))]
    arguments = []

    def invent(shape, kind):
        """Floats, or indices for an axis of size `kind`, some of them out of range."""
        if kind == "normal":
            arguments.append(generator.normal(size=shape).astype(dtype))
        else:
            arguments.append(generator.integers(-1 - kind // 8, kind + 1 + kind // 8, shape).astype(np.int32))
        return jnp.asarray(arguments[-1])

    def program(states, arguments):
        supply = iter(arguments)
        return _Builder(seed, states, lambda shape, kind: next(supply), ranks).run(only)

    jax.make_jaxpr(lambda states: _Builder(seed, states, invent, ranks).run(only), axis_env=[("r", ranks)])(
        states
    )
    return program, (states, arguments)


def _check(ours, program, args):
    float32_run = None if args[0][0].dtype == np.float32 else under_xla(program)(*in_float32(args))
    results = ours(*jax.tree.map(jnp.array, args))
    before = args[0], [None] * len(results[1])
    try:
        assert_correct(results, under_xla(program)(*args), float32_run, before)
    except AssertionError:
        # XLA's fused code is wrong on a few of these programs, and then differs from its own unfused code.
        with jax.disable_jit(), jax.default_matmul_precision("highest"):
            unfused = program(*jax.tree.map(jnp.asarray, args))
        with pytest.raises(AssertionError):
            assert_correct(under_xla(program)(*args), unfused, float32_run, before)
        assert_correct(results, unfused, float32_run, before)


def check_random_program(engine, seed, only=()):
    program, args = random_program(seed, only=only)
    _check(engine(program), program, args)


def check_random_surroundings(transform, seed):
    """`transform` makes a kernel of the program, which then gets surroundings in XLA."""
    (program, args), (surroundings, donate) = random_program(seed), draw(seed)
    print([surrounding.__name__ for surrounding in surroundings], donate)
    plain, *arrays = surround(surroundings, program, *args)
    _check(
        jax.jit(surround(surroundings, transform(program), *args)[0], donate_argnums=donate), plain, arrays
    )
