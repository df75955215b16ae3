"""Lets a program ask Python something, and keep its device busy until it needs the reply.

JAX's own callbacks wait for all of a GPU's work. On a GPU, a call of such a program returns only after its
last reply has been sent.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk import _native

_POST, _COLLECT = "jax_mpk_post", "jax_mpk_collect"

_numbers = itertools.count()
_answerers: WeakValueDictionary[int, Answerer] = WeakValueDictionary()


class Answerer:
    """Replies to one run of a program, which is given its `number`. It must be kept until that has ended."""

    def __init__(self, reply_to: Callable[[np.ndarray], np.ndarray]) -> None:
        self.number = next(_numbers) % 2**31
        self.failure: BaseException | None = None  # the program then got zeros
        self._reply_to, self._lock = reply_to, threading.Lock()
        # Each of several devices sends the same messages, and may be one behind.
        self._latest: deque[tuple[bytes, np.ndarray]] = deque(maxlen=2)
        _answerers[self.number] = self

    def reply(self, message: bytes) -> np.ndarray:
        with self._lock:
            for earlier, reply in self._latest:
                if earlier == message:
                    return reply
            reply = np.ascontiguousarray(self._reply_to(np.frombuffer(message, np.int32)[1:]))
            self._latest.append((message, reply))
            return reply


class Posted(NamedTuple):
    message: jax.Array
    reply: jax.ShapeDtypeStruct

    def collect(self, after: jax.Array) -> jax.Array:
        """The reply. The host works it out while the device computes `after`."""
        reply: jax.Array = jax.ffi.ffi_call(_COLLECT, self.reply)(self.message, after)
        return reply


def post(
    number: jax.Array, message: jax.Array, reply: jax.ShapeDtypeStruct, before: jax.Array
) -> tuple[Posted, jax.Array]:
    """Sends int32s to an answerer, which gets them flat. Gives `before` back, for the work that goes on."""
    _register()
    message = jnp.concatenate([number[None], message.ravel()], dtype=jnp.int32)
    call = jax.ffi.ffi_call(
        _POST, jax.ShapeDtypeStruct(before.shape, before.dtype), input_output_aliases={1: 0}
    )
    size = np.int64(reply.size * reply.dtype.itemsize)
    return Posted(message, reply), call(message, before, reply_bytes=size)


@functools.cache
def _register() -> None:
    for platform, own in _native.host_handlers().items():
        for name, handlers in zip((_POST, _COLLECT), own, strict=True):
            jax.ffi.register_ffi_target(name, handlers, platform=platform)


# The handlers call these two.


def answer(message: bytes) -> np.ndarray:
    return _answerers[_number_in(message)].reply(message)


def note_failure(message: bytes, error: BaseException) -> None:
    if answerer := _answerers.get(_number_in(message)):
        answerer.failure = answerer.failure or error


def _number_in(message: bytes) -> int:
    return int(np.frombuffer(message, np.int32, 1)[0])
