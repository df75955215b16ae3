"""What is refused, and how."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from jax_mpk.compiler.importer import import_jaxpr, require_supported, unsupported_reason
from jax_mpk.errors import UnsupportedError

X = jax.ShapeDtypeStruct((8,), jnp.float32)


def sharded(fn, devices):
    mesh = AbstractMesh((devices,), ("d",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


REFUSED = [
    ("fft", "no rule", lambda x: jnp.fft.fft(x)),
    ("fft", "no rule", lambda x: lax.scan(lambda c, _: (jax.jit(jnp.fft.fft)(c).real, None), x, length=2)),
    ("while", "trip count", lambda x: lax.while_loop(lambda y: y[0] < 9, jnp.exp, x)),
    ("pure_callback", "no rule", lambda x: jax.pure_callback(abs, X, x)),
    ("debug_print", "no rule", lambda x: jax.debug.print("{}", x)),
    ("scan", "limit", lambda x: lax.fori_loop(0, 10**7, lambda _, y: y + 1, x)),
    ("sort", "1,073,741,824", lambda x: jnp.sort(jnp.broadcast_to(x[0], 2**30 + 1))),
    ("convert_element_type", "int4", lambda x: x.astype("int4")),
    ("sqrt", "complex", lambda x: jnp.sqrt(x * 1j)),
    ("scatter", "apply", lambda x: x.at[2].apply(jnp.sin)),
    ("random_seed", "rbg", lambda x: jax.random.key(x[0].astype(int), impl="rbg")),
    ("shard_map", "several devices", lambda x: sharded(jnp.exp, 2)(x)),
]


@pytest.mark.parametrize(("name", "why", "fn"), REFUSED, ids=[f"{name}-{why}" for name, why, _ in REFUSED])
def test_a_refusal_names_the_primitive_the_line_and_the_cure(name, why, fn):
    jaxpr = jax.make_jaxpr(fn)(X)
    for entry in (require_supported, import_jaxpr):
        with pytest.raises(UnsupportedError) as raised:
            entry(jaxpr)
        for part in (f"`{name}`", why, f"{__file__}:{fn.__code__.co_firstlineno}:", "fallback=True"):
            assert part in str(raised.value)
    assert any(f"`{name}`" in (unsupported_reason(eqn) or "") for eqn in jaxpr.eqns)


def test_a_refusal_gives_the_shapes():
    with pytest.raises(UnsupportedError, match=r"\(complex64\[8\]\) -> \(complex64\[8\]\)"):
        require_supported(jax.make_jaxpr(jnp.fft.fft)(X))


def test_dead_equations_do_not_count():
    def step(x):
        jnp.fft.fft(x)
        return jax.jit(lambda y: (y + 1, jnp.fft.fft(y)))(x)[0]

    assert len(import_jaxpr(jax.make_jaxpr(step)(X)).results) == 1


def test_supported_equations_have_no_reason():
    jaxpr = jax.make_jaxpr(lambda x: lax.scan(lambda c, y: (jax.nn.relu(c + y), c), 0.0, jnp.sort(x)))(X)
    assert {unsupported_reason(eqn) for eqn in jaxpr.eqns} == {None}


@pytest.mark.parametrize("devices", [1, 2])
def test_a_collective_needs_an_axis_of_one_device(devices):
    (outer,) = jax.make_jaxpr(sharded(lambda x: x + lax.psum(x, "d"), devices))(X).eqns
    reasons = [reason for eqn in outer.params["jaxpr"].eqns if (reason := unsupported_reason(eqn))]
    assert len(reasons) == devices - 1 and all("several devices" in reason for reason in reasons)
