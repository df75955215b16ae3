"""A quantised matrix in a checkpoint, whatever tensors its maker stores it in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..errors import CheckpointError
from ..loading.tensors import Tensor
from .formats import Fp8, Quantised, WeightArrays


@dataclass(frozen=True)
class QuantisedTensor:
    key: str
    shape: tuple[int, ...]  # [..., out, in]
    format: Quantised
    read_arrays: Callable[[], WeightArrays]

    @property
    def dtype(self) -> np.dtype:
        """The one that holds its numbers."""
        return np.dtype(np.float32)

    def arrays(self, scale_dtype: DTypeLike) -> WeightArrays:
        arrays = self.read_arrays()
        with np.errstate(over="ignore"):
            scales = arrays.scales.astype(scale_dtype)
        if np.isinf(scales).any():
            raise CheckpointError(f"{self.key} has scales too large for float16: load it as bfloat16.")
        return arrays._replace(scales=scales)

    def read(self, dtype: np.dtype) -> np.ndarray:
        """For what a model never holds quantised, such as a router."""
        arrays = jax.tree.map(jnp.asarray, self.arrays(self.format.scale_dtype(jnp.float32)))
        return np.asarray(self.format.decode(arrays, jnp.float32).astype(dtype))

    def outputs(self, chosen: slice) -> QuantisedTensor:
        """Some of the rows of each matrix."""
        *stack, outputs, inputs = self.shape
        (start, stop, step), rows = chosen.indices(outputs), self.format.rows
        kept = rows if step == 1 and start % rows == 0 else 1
        blocks = np.arange(start, stop, step * kept) // rows

        def read_arrays() -> WeightArrays:
            arrays = self.read_arrays()
            scales, zeros = (None if grid is None else grid[..., blocks, :] for grid in arrays[1:3])
            weight = np.ascontiguousarray(arrays.weight[..., chosen, :])
            return arrays._replace(weight=weight, scales=scales, zeros=zeros)

        shape = (*stack, len(range(start, stop, step)), inputs)
        return replace(self, shape=shape, format=replace(self.format, rows=kept), read_arrays=read_arrays)

    def transposed(self, select: Callable[[np.ndarray], np.ndarray]) -> QuantisedTensor:
        """For blocks that lie as [..., in, out]. `select` transposes them, and may take some outputs."""
        format, (inputs, outputs) = self.format, self.shape[-2:]
        columns = select(np.broadcast_to(np.arange(inputs)[:, None], self.shape))
        is_transposed = np.array_equal(columns[(0,) * (columns.ndim - 1)], np.arange(inputs))
        if not is_transposed or not isinstance(format, Fp8) or format.rows == 1 or inputs % format.rows:
            raise CheckpointError(f"{self.key} is quantised in an arrangement that is not supported.")

        def read_arrays() -> WeightArrays:
            weight, scales, *_ = self.read_arrays()
            scales = np.repeat(scales, format.group or outputs, -1)[..., :outputs]
            return WeightArrays(np.ascontiguousarray(select(weight)), select(scales))

        return replace(self, shape=columns.shape, format=Fp8(format.rows), read_arrays=read_arrays)


def stack_quantised(key: str, tensors: Sequence[Tensor]) -> QuantisedTensor:
    """For experts that are stored one by one."""
    parts = [tensor for tensor in tensors if isinstance(tensor, QuantisedTensor)]
    if len(parts) < len(tensors) or len({replace(part.format, is_ordered=False) for part in parts}) > 1:
        raise CheckpointError(f"The experts of {key} are not all quantised alike, which is not supported.")
    format = replace(parts[0].format, is_ordered=any(part.format.is_ordered for part in parts))
    shape = (len(parts), *parts[0].shape)

    def read_arrays() -> WeightArrays:
        stack = jax.tree.map(
            lambda array: np.empty(array.shape, array.dtype), format.shapes(shape, np.float32)
        )
        for index, part in enumerate(parts):
            for whole, own in zip(stack, part.read_arrays(), strict=True):
                if whole is not None:  # only an order can be missing
                    whole[index] = np.arange(shape[-1]) if own is None else own
        return stack

    return QuantisedTensor(key, shape, format, read_arrays)
