"""After a prefill pass, writes a learned draft's keys and values from the outputs of the tapped layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mpk.models.parallel import WHOLE, Devices

from ..kv_cache.geometry import Geometry
from ..step import Weights, full_precision
from .adapter import ModelAdapter
from .compiling import lowered
from .inputs import Packing
from .prefill import QUICK_OPTIONS, Pass, following_tokens, packed_span


class DraftPrefill:
    def __init__(self, adapters: Sequence[ModelAdapter], pool: Any, geometry: Geometry) -> None:
        self._adapters, self._pool, self._geometry = adapters, pool, geometry
        self.compiled: dict[Pass, jax.stages.Compiled] = {}

    def compile(self, shape: Pass) -> None:
        main, draft = self._adapters
        specs = ([main.weight_specs, draft.weight_specs], WHOLE, WHOLE, WHOLE), WHOLE
        options = {"donate_argnums": 1, "compiler_options": QUICK_OPTIONS}
        run = Devices(main.devices).jit(partial(self._store, shape), *specs, **options)
        output = jax.ShapeDtypeStruct((1, shape.size, draft.model.config.width), main.dtype)
        arguments = self._pool, self._packing(shape).shape, dict.fromkeys(draft.model.taps, output)
        with full_precision(draft.dtype):
            self.compiled[shape] = lowered(run, [main.weights, draft.weights], *arguments).compile()

    def run(
        self,
        shape: Pass,
        weights: list[Weights],
        pool: Any,
        packed: np.ndarray,
        tapped: Mapping[int, jax.Array],
    ) -> Any:
        """Consumes the draft's pool, and gives the new one."""
        return self.compiled[shape](weights, pool, packed, tapped)

    def _packing(self, shape: Pass) -> Packing:
        return Packing(self._geometry, 0, shape.pieces, shape.size)

    def _store(self, shape: Pass, weights: list[Weights], pool: Any, packed: jax.Array, tapped: Any) -> Any:
        model, draft = (
            each.structure.unflatten(own) for each, own in zip(self._adapters, weights, strict=True)
        )
        inputs = self._packing(shape).unpack(packed)
        span, chunk = packed_span(shape, inputs, self._geometry)
        following = following_tokens(inputs, chunk)
        return draft.store(
            model, draft.fuse(model, [tapped[tap] for tap in draft.taps]), following[None], span, pool
        )
