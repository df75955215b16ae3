"""A decode step to measure: a model's dimensions, a batch, a position, a cache and a way of sampling."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mpk.generation.config import MAX_BATCH, require_batch
from jax_mpk.generation.runner.traffic import bytes_per_step
from jax_mpk.generation.sampling import Sampling
from jax_mpk.generation.speculation.checks import require_tree
from jax_mpk.generation.speculation.trees import ancestors_of, in_words
from jax_mpk.generation.step import Layout, ModelStep, Step, shapes_of
from jax_mpk.models import Cache, Decoder, random_cache, with_random_weights
from jax_mpk.models.caches import State, with_state_rows
from jax_mpk.models.memory import shortage, size_in_bytes
from jax_mpk.models.parallel import Devices, each_shard, first_devices, shard_shapes
from jax_mpk.models.quantisation.cache_dtypes import checked_cache_dtype

from .loop import step_specs
from .routing import settle_routing

SPARE_SLOTS = 128
MAX_TOKENS = 64  # of each request in a step


@dataclass(frozen=True)
class Workload:
    name: str
    model: Decoder  # its weights are not used, so it may be abstract
    batch: int = 1
    position: int = 128
    capacity: int | None = None  # by default, SPARE_SLOTS beyond the position
    sampling: Sampling = field(default_factory=Sampling)
    steps: int = 1
    tokens: int = 1  # of each row in a step; several form a tree, as in speculation
    page_size: int | None = None  # makes the cache a pool of pages, dealt to the rows at random
    kv_cache_dtype: str | None = None
    fallback: bool = False  # as for megakernel: XLA runs the collectives, with kernels between them
    prefill_tokens: int = 0  # of one more request's prompt, which end at the position; a mixed step

    def __post_init__(self) -> None:
        require_batch(self.batch)
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise ValueError(f"A step takes 1 to {MAX_TOKENS} tokens a row, not {self.tokens}.")
        require_tree(self.model, self.tokens)
        if self.prefill_tokens:
            self._require_mixed_step()
        if self.page_size is not None and not 1 <= self.page_size <= self.model.config.context:
            raise ValueError(f"A page must hold from 1 token to the whole context, not {self.page_size:,}.")
        object.__setattr__(self, "kv_cache_dtype", checked_cache_dtype(self.kv_cache_dtype))
        end, context = self.position + self.steps + self.tokens - 1, self.model.config.context
        if self.position < 0:
            raise ValueError(f"The position must be 0 or more, not {self.position}.")
        reach = f"Position {self.position:,}" + (f" plus {self.steps} steps" if self.steps > 1 else "")
        reach += f" with {self.tokens} tokens a step" if self.tokens > 1 else ""
        if end > context:
            raise ValueError(f"{reach} is beyond the context of {self.name}, {context:,} tokens.")
        capacity = self.slots if self.capacity is None else self.capacity
        if capacity < end or self.slots >= 2**31:
            raise ValueError(f"{reach} needs a capacity from {end:,} to 2**31 - 1, not {capacity:,}.")

    def _require_mixed_step(self) -> None:
        if not 0 < self.prefill_tokens <= (most := min(MAX_BATCH - self.batch, self.position + 1)):
            raise ValueError(
                f"With this batch and position, a step prefills 0 to {most} tokens, "
                f"not {self.prefill_tokens}."
            )
        if self.page_size is None or self.tokens > 1 or self.model.config.is_recurrent:
            raise ValueError(
                "A step that prefills needs a page size, one token a row, and no recurrent layers."
            )

    @property
    def requests(self) -> int:
        return self.batch + bool(self.prefill_tokens)

    @property
    def slots(self) -> int:
        """For each row, in whole pages."""
        slots = self.position + SPARE_SLOTS if self.capacity is None else self.capacity
        return slots + -slots % (self.page_size or 1)

    @property
    def features(self) -> list[str]:
        """What sets it apart from the plain step."""
        named = {
            f"{self.model.quantize} weights": self.model.quantize,
            f"{self.tokens} tokens": self.tokens > 1,
            f"{self.prefill_tokens} prefill tokens": self.prefill_tokens,
            f"pages of {self.page_size}": self.page_size,
            f"{self.kv_cache_dtype} cache": self.kv_cache_dtype,
        }
        return [name for name, is_used in named.items() if is_used]

    def bytes_per_step(self) -> int:
        """On each device."""
        middle = self.position + (self.steps - 1) / 2
        return bytes_per_step(self.model, self.requests, middle, self.tokens, self.kv_cache_dtype)

    def step(self) -> Step:
        """The engine's step, with its sampler. On several devices, one `shard_map`."""
        step = ModelStep(jax.tree.structure(self.model))
        return Devices(self.model.devices).map(step, *step_specs(self.model))

    def abstract_arguments(self) -> tuple[Any, ...]:
        cache = with_state_rows(self.model.cache_shapes(*self._cache_size(), self.kv_cache_dtype), self.batch)
        pages = self.page_size and jax.ShapeDtypeStruct(
            (self.requests, self.slots // self.page_size), np.int32
        )
        return tuple(shapes_of((jax.tree.leaves(self.model), cache, *self._inputs(pages))))

    def require_parity_check(self) -> None:
        """Two right float32 runs may round a key to neighbouring bytes, and later layers spread that."""
        if self.kv_cache_dtype and self.model.dtype == np.float32:
            raise ValueError(
                f"Timing an {self.kv_cache_dtype} cache is not supported with float32, where one rounding "
                "would fail parity: use bfloat16 or float16."
            )

    def require_room(self) -> None:
        devices, (_, cache, *inputs) = len(first_devices(self.model.devices)), self.abstract_arguments()
        needed = size_in_bytes((shard_shapes(self.model), inputs)) + size_in_bytes(cache) // devices
        if problem := shortage(needed, devices):
            raise MemoryError(
                f"{self.name} with its cache {problem}: choose a smaller shape, batch or capacity."
            )

    def random_arguments(self) -> tuple[Any, ...]:
        """The step's arguments, drawn on the device. The same on every call, given a sampling seed."""
        self.require_room()
        model, pages = with_random_weights(self.model), None
        if model.config.routing and model.devices > 1:
            model = each_shard(model, lambda shard, rank: settle_routing(shard))
        elif model.config.routing:
            settle_routing(model)
        if self.page_size:
            dealt = np.random.default_rng(0).permutation(self._cache_size()[0]).astype(np.int32)
            pages = dealt.reshape(self.requests, -1)
        return jax.tree.leaves(model), self.random_cache(), *Devices(model.devices).put(self._inputs(pages))

    def random_cache(self) -> Cache:
        draw = partial(random_cache, self.model, kv_cache_dtype=self.kv_cache_dtype)
        if not (self.page_size and self.model.config.is_recurrent):
            return draw(*self._cache_size())

        @jax.jit  # which never draws the halves that are left out
        def pages_and_states() -> Cache:
            both = zip(draw(*self._cache_size()), draw(self.batch, 1), strict=True)
            return [by_row if isinstance(by_row, State) else by_page for by_page, by_row in both]

        return list(pages_and_states())

    def _cache_size(self) -> tuple[int, int]:
        if self.page_size is None:
            return self.batch, self.slots
        return self.requests * self.slots // self.page_size, self.page_size

    def _inputs(self, pages: Any) -> tuple[Any, ...]:
        count = self.batch * self.tokens + self.prefill_tokens
        tokens: Any = np.arange(count, dtype=np.int32) % self.model.config.vocabulary
        ancestors = None
        if self.tokens > 1:
            binary_tree = in_words(ancestors_of([node // 2 for node in range(self.tokens - 1)]))
            tokens, ancestors = tokens.reshape(self.batch, -1), np.tile(binary_tree, (self.batch, 1, 1))
        positions = np.full(self.batch, self.position, np.int32)
        layout = Layout(ancestors, pages, last_positions=np.full(self.batch, self.slots - 1, np.int32))
        if self.prefill_tokens:
            prompt = np.arange(1 - self.prefill_tokens, 1, dtype=np.int32) + self.position
            positions, owners = (
                np.concatenate([positions, prompt]),
                np.arange(count, dtype=np.int32).clip(0, self.batch),
            )
            layout = layout._replace(owners=owners)
        return tokens, positions, self.sampling.controls(self.batch * self.tokens), layout
