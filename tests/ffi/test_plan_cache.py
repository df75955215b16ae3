"""A plan from the disk is the plan that the compiler would make."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import array_cases
from support.plans import arguments, bits, decode_step

from jax_mpk import api, compiler, runtime
from jax_mpk.compiler.importer.fingerprint import fingerprint
from jax_mpk.compiler.target import named_target
from jax_mpk.runtime import planner, plans

H100 = named_target("h100")
X = np.arange(2048, dtype=np.float32)


@pytest.fixture(autouse=True)
def planned(monkeypatch, tmp_path):
    """Starts with an empty cache, and lists the plans that are made."""
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path / "cache"))
    made, compile_jaxpr = [], compiler.compile_jaxpr
    monkeypatch.setattr(compiler, "compile_jaxpr", lambda *args: made.append(args) or compile_jaxpr(*args))
    return made


def program(fn, *args, target=H100):
    return plans.cached_program(api.trace(lambda *args: fn(*args), *args).jaxpr, target)


def contents(program):
    constants = [(array.shape, array.dtype) for array in program.constants], bits(program.constants)
    return vars(program) | {"constants": constants}


def with_constants_of_every_kind(x, key):
    narrow, pair = jnp.asarray(X[:8], jnp.bfloat16), np.complex64([1j, 2])
    bits = jax.random.bits(jax.random.key(3), (4,)) + jax.random.bits(key, (4,))
    return x[:8] * narrow, x[:2] * pair, jnp.sqrt(jnp.arange(8.0)) * x[0], bits, jax.random.split(key), x


@pytest.mark.parametrize(
    ("fn", "args"),
    [(decode_step, arguments), (with_constants_of_every_kind, lambda: (X, jax.random.key(0)))],
)
def test_a_plan_comes_back_as_it_was(fn, args, planned):
    first, second = (program(fn, *args()) for _ in range(2))
    assert len(planned) == 1 and contents(first) == contents(second)


@pytest.mark.parametrize(
    ("fn", "args"),
    [(decode_step, arguments), (with_constants_of_every_kind, lambda: (X, jax.random.key(0)))],
)
def test_another_process_makes_the_same_plan(fn, args, monkeypatch):
    jaxpr = api.trace(fn, *args()).jaxpr
    expected = compiler.compile_jaxpr(jaxpr, H100)
    monkeypatch.setattr(planner, "plan_graph", None)
    assert contents(planner.compile_apart(jaxpr, H100)) == contents(expected)


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_a_step_is_planned_here_if_the_other_process_fails(python, monkeypatch):
    jaxpr = api.trace(decode_step, *arguments()).jaxpr
    monkeypatch.setattr(planner.sys, "executable", python)
    assert contents(planner.compile_apart(jaxpr, H100)) == contents(compiler.compile_jaxpr(jaxpr, H100))


def test_no_primitive_has_a_fingerprint_that_changes_between_traces():
    for case in array_cases.CASES:
        digests = set()
        for _ in range(2):
            jax.clear_caches()
            with jax.enable_x64(case.x64):
                digests.add(fingerprint(api.trace(case.fn, *case.args).jaxpr).digest)
        assert len(digests) == 1, case


def one_of(values, at):
    return np.where(np.arange(len(values)) == at, values + 1, values)


# Each is traced with 0 and with 1, from the same source line.
DIFFERENCES = {
    "a primitive": lambda x, n: (jnp.sin, jnp.cos)[n](x),
    "a parameter": lambda x, n: x[n : n + 8],
    "an operand's place": lambda x, n: jnp.subtract(*(x, x * x)[:: 1 - 2 * n]),
    "a result's place": lambda x, n: (x + 1, x * x)[:: 1 - 2 * n],
    "a type": lambda x, n: x.astype(("float16", "bfloat16")[n]),
    "a last bit": lambda x, n: x * np.float32(1 + n * 2**-23),
    "a zero's sign": lambda x, n: x * (0.0, -0.0)[n],
    "a fill value": lambda x, n: x.at[x.astype(int)].get(mode="fill", fill_value=n),
    "a small constant": lambda x, n: x[:1024] * one_of(X[:1024], 500 + n),
    "a long ramp": lambda x, n: x + np.arange(2048, dtype=np.int32) * (2 + n),
    "one large constant or two": lambda x, n: (x + X) * (X, X + 0)[n],
    "a called function": lambda x, n: jax.jit(lambda x: x + one_of(X[:4], n)[0])(x),
    "a scan's direction": lambda x, n: jax.lax.scan(lambda a, b: (2 * a + b, a), x[0], x[:4], reverse=n > 0),
    "the source line": lambda x, n: eval(compile("\n" * n + "x + 1", "step.py", "eval"), {"x": x}),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_steps_that_differ_get_their_own_plans(name, planned):
    for n in (0, 1, 0, 1):
        program(lambda x, n=n: DIFFERENCES[name](x, n), X)
    assert len(planned) == 2


def test_the_target_and_the_compiler_are_part_of_the_key(planned, monkeypatch):
    for compiler_version in ("old", "new"):
        monkeypatch.setattr(plans, "_COMPILER", compiler_version)
        for workers in (3, 4, 3):
            assert program(jnp.tanh, X, target=dataclasses.replace(H100, workers=workers)).workers == workers
    assert len(planned) == 4


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_closed_over_weights_stay_off_the_disk_and_are_never_stale(kind, planned):
    for scale in (1, 2):
        weight = kind(np.full((2048, 64), scale, np.float32))
        found = program(jax.jit(lambda x, weight=weight: x @ weight), X)
        assert bits(found.constants[0]) == bits(weight)
    (entry,) = runtime.cache_folder().iterdir()
    assert len(planned) == 1 and entry.stat().st_size < weight.nbytes / 8


@pytest.mark.parametrize("damage", [lambda entry: entry[:-1], lambda _: b"{}\n", lambda _: b"junk"])
def test_an_entry_that_cannot_be_read_is_planned_again(damage, planned, monkeypatch):
    first = program(jnp.tanh, X)
    monkeypatch.setattr(plans, "cache_get", lambda key: damage(runtime.cache_get(key)))
    assert contents(program(jnp.tanh, X)) == contents(first) and len(planned) == 2
