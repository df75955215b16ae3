import jax
import jax.numpy as jnp
import pytest
from toy_decoder import WIDTH, arguments, assert_close, kernels, normal, step

from jax_mpk import UnsupportedError, megakernel

W, X = normal(0, WIDTH, WIDTH), normal(1, WIDTH)


def by_fft(x):
    return jnp.fft.irfft(jnp.fft.rfft(x))[::-1]


def by_callback(x):
    return jax.pure_callback(lambda x: x[::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def by_while(x):
    return jax.lax.while_loop(lambda x: x[0] < 3, jnp.exp, x)


def between_products(middle):
    return lambda w, x: jnp.tanh(middle(x @ w) @ w)


def check(fn, *args, count):
    fast = megakernel(fn, fallback=True)
    assert_close(jax.jit(fast)(*args), fn(*args))
    found = kernels(fast, *args)
    assert len(found) == count
    return found


@pytest.mark.parametrize(
    ("middle", "name", "count"),
    [(by_fft, "fft", 2), (by_callback, "pure_callback", 2), (by_while, "while", 3)],
)
def test_an_unsupported_primitive_is_named_with_its_line_or_left_to_xla(middle, name, count):
    line = middle.__code__.co_firstlineno + 1
    with pytest.raises(UnsupportedError, match=rf"{name}.*test_fallback\.py:{line}.*fallback=True"):
        megakernel(between_products(middle))(W, X)
    check(between_products(middle), W, X, count=count)


def test_a_supported_step_is_still_one_kernel():
    check(step, *arguments(), count=1)


def test_independent_branches_share_their_kernels():
    check(lambda w, x: by_fft(x @ w) @ w + by_fft(w @ x) @ w + by_callback(x * 2), W, X, count=2)


def test_views_alone_make_no_kernel():
    check(lambda x: by_fft(x.reshape(2, -1)[0])[None].T, X, count=0)


def test_nothing_of_a_weights_size_crosses_between_kernels():
    def fn(w, x):
        transposed, scaled = w.T, w * 2
        return by_fft(transposed @ x) @ transposed @ scaled

    for kernel in check(fn, W, X, count=2):
        assert [aval.shape for aval in kernel.out_avals] == [(WIDTH,)]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda fn: jax.jit(jax.checkpoint(jax.jit(fn)))])
def test_kernels_reach_across_calls(wrap):
    check(lambda w, x: wrap(between_products(by_fft))(w, x * 2) @ w, W, X, count=2)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_is_unrolled_so_that_no_weight_is_sliced_by_xla(reverse):
    def fn(layers, x):
        return jax.lax.scan(
            lambda x, w: (between_products(by_fft)(w, x), x.sum()), x, layers, reverse=reverse
        )

    for kernel in check(fn, normal(2, 2, WIDTH, WIDTH), X, count=3):
        assert (WIDTH, WIDTH) not in [aval.shape for aval in kernel.in_avals]


def test_a_long_loop_stays_a_loop_with_kernels_in_its_body():
    def fn(w, x):
        return jax.lax.fori_loop(0, 1000, lambda _, y: between_products(by_fft)(w, y) + x, x)

    check(fn, W / 4, X, count=2)


@pytest.mark.parametrize("taken", [False, True])
def test_a_cond_has_kernels_in_its_branches(taken):
    def fn(which, w, x):
        return jax.lax.cond(which == 1, between_products(by_fft), lambda w, x: x @ w, w, x)

    check(fn, jnp.int32(taken), W, X, count=4)


def test_effects_are_never_dropped_and_keep_their_order():
    heard = []

    def fn(w, x):
        y = x @ w
        jax.debug.callback(lambda _: heard.append("first"), y, ordered=True)
        jax.debug.callback(lambda _: heard.append("second"), x, ordered=True)
        return y @ w

    with pytest.raises(UnsupportedError, match="debug_callback"):
        megakernel(fn)(W, X)
    fast = megakernel(fn, fallback=True)
    assert_close(fast(W, X), X @ W @ W)
    jax.effects_barrier()
    assert heard == ["first", "second"]
    assert len(kernels(fast, W, X)) == 1


def test_fallback_works_under_vmap_and_with_closed_over_arrays():
    big, rows = normal(3, 300, 300), normal(4, 3, 300)

    def fn(x):
        return by_fft(x @ big) @ big + X[0]

    assert_close(jax.vmap(megakernel(fn, fallback=True))(rows), jax.vmap(fn)(rows))
