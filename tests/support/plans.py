"""One decoder that many tests share, and ways to run a plan that a test has changed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mpk
from benchmarks.decoder import Decoder, Form, Sizes, host_draws
from benchmarks.tuning import retuned
from jax_mpk import api, runtime
from jax_mpk.compiler.pipeline import plan_jaxpr, program_of
from support.comparison import to_host
from support.decoding import tokens_at

# Its products are cut into many tasks, and its attention is split at late positions.
MEDIUM = Sizes(
    layers=2, width=256, heads=4, kv_heads=2, head_size=64, mlp_width=512, vocabulary=1001, capacity=2048
)
_DECODER = Decoder(Form(), MEDIUM)


def card(**changes):
    """The local GPU. Where there is none, an H100, whose plans the CPU back end runs."""
    target = runtime.resolve_target(None if jax.default_backend() == "gpu" else "h100")
    return dataclasses.replace(target, **changes)


def always_wide(target=None):
    """Every product that can be is wide, on mma.sync, and every mailbox that can be is behind a counter."""
    return retuned(target or card(), warpgroup_rows=0, wide_margin=-(10**9), cleared_bytes=0, counted_bytes=0)


def on_warpgroups(target=None):
    """Every product that can be is wide, and on wgmma."""
    if (target or card()).arch != 90:
        pytest.skip("only Hopper has wgmma")
    return retuned(always_wide(target), warpgroup_rows=256, warpgroup_from_rows=1, warpgroup_margin=-(10**9))


def always_tiled(target=None):
    """Attention goes by tiles of query rows wherever it can."""
    return retuned(target or card(), tiled_from_rows=1)


def always_grouped(target=None):
    """Rows that gather a matrix each form crews, however little that saves."""
    return retuned(target or card(), grouped_from_rows=2, grouped_share=1, grouping_time=0)


def decode_step(weights, cache, inputs):
    """Greedy, so that integers pass between SMs too. It returns the logits and the token, then the cache."""
    logits, cache = _DECODER.step(weights, cache, inputs)
    return (logits, logits.argmax(-1)), cache


@functools.cache
def _arrays():
    draw = host_draws()
    return jax.tree.map(to_host, (_DECODER.weights("bfloat16", draw), _DECODER.cache("bfloat16", draw)))


def arguments(position=1900):
    """Fresh NumPy arguments for `decode_step`, which a test may change."""
    inputs = _DECODER.inputs(position, tokens_at(0, 1, MEDIUM.vocabulary))
    return *jax.tree.map(np.array, _arrays()), inputs


@functools.cache
def shared_step():
    """`decode_step` as a megakernel, compiled once for all tests."""
    return jax.jit(jax_mpk.megakernel(decode_step, target=card()), donate_argnums=1)


def run_shared_step(*args):
    results = shared_step()(*jax.tree.map(jnp.array, args or arguments()))
    jax_mpk.check(results)
    return results


def plan_of(fn, *args, target=None, profile=False):
    return plan_jaxpr(api.trace(fn, *args).jaxpr, target or card(), profile=profile)


def shared_program(target=None, profile=False):
    return program_of(plan_of(decode_step, *arguments(), target=target, profile=profile))


def run_program(program, *args):
    """The flat results of a program. It does not check for a timeout."""
    return jax.block_until_ready(jax.jit(functools.partial(runtime.call, program))(*jax.tree.leaves(args)))


def bits(results):
    return [to_host(leaf).tobytes() for leaf in jax.tree.leaves(results)]
