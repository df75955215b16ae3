"""What a recurrent block keeps of the last few tokens: a short convolution, or a token shift."""

import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import matrix
from benchmarks.architectures.parts import short_convolution

from .choices import Choices


class Convolution:
    def __init__(self, pick: Choices, channels: int) -> None:
        self._kind = pick("convolution", "sum", "einsum", "primitive", "roll", "token_shift")
        taps = 2 if self._kind == "token_shift" else pick.size("taps", 2, 3, 4, 4)
        self._is_time_last = self._kind != "token_shift" and pick.flag("time_last")
        kept = taps if self._kind == "roll" else taps - 1
        self.state_shape = (channels, kept) if self._is_time_last else (kept, channels)
        self.weights = matrix(*((channels, taps) if self._is_time_last else (taps, channels)), inputs=taps)

    def __call__(self, taps: Array, earlier: Array, x: Array) -> tuple[Array, Array]:
        """The mixed `[batch, channels]`, and the next state."""
        time = 2 if self._is_time_last else 1
        new = jnp.expand_dims(x, time).astype(earlier.dtype)
        if self._kind == "token_shift":
            return x * taps[0] + (earlier[:, 0].astype(x.dtype) - x) * taps[1], new
        if self._kind == "primitive":
            turned = (lambda array: array.mT) if self._is_time_last else (lambda array: array)
            y, window = short_convolution(turned(new), turned(earlier), turned(taps)[:, None])
            return y[:, 0].astype(x.dtype), turned(window)
        before = (slice(None),) * time
        if self._kind == "roll":
            window = kept = jnp.roll(earlier, -1, time).at[(*before, -1)].set(new.squeeze(time))
        else:
            window = jnp.concatenate([earlier, new], time)
            kept = window[(*before, slice(1, None))]
        axes = "ct" if self._is_time_last else "tc"
        y = (
            jnp.einsum(f"b{axes},{axes}->bc", window, taps)
            if self._kind == "einsum"
            else (window * taps).sum(time)
        )
        return y.astype(x.dtype), kept
