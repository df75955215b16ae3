"""What every family has in common: its dimensions, its cache and its forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from . import caches
from .caches import LayerCache, State, capacity_of
from .cuts import Part
from .experts import Routing
from .layers import Embedding, Factory, Linear, as_head
from .layers.attention import LayerKind, Span, soft_cap
from .loading.files import Origin
from .loading.sampling_defaults import SamplingDefaults
from .loading.token_bans import TokenBans
from .overrides import offered_span
from .parallel import (
    BY_HEAD,
    WHOLE,
    Devices,
    devices_of,
    first_devices,
    is_on_a_shard,
    require_count,
    weight_specs,
)
from .quantisation.cache_dtypes import abstract
from .settings import Settings
from .tokenizer import Tokenizer

Cache = list[LayerCache]
MAX_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Recurrent(LayerKind):
    """A layer that keeps a State in place of keys and values. These are its shapes for one row."""

    inputs: tuple[int, int]
    memory: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Stateless(LayerKind):
    """A layer that looks at each token alone."""


@dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    context: int  # the most tokens in a sequence, prompt included
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerKind, ...]
    activation: str
    epsilon: float
    tied: bool  # the embedding serves as the head
    logit_cap: float | None = None
    routing: Routing | None = None  # in a mixture of experts
    # For each layer, the layer whose keys and values it attends to. By default each has its own.
    cache_owners: tuple[int, ...] = ()

    def query_part(self, size: int | None = None) -> Part:
        return Part("attention heads", self.heads, size or self.head_size)

    def kv_part(self, heads: int | None = None, size: int | None = None) -> Part:
        return Part("key-value heads", heads or self.kv_heads, size or self.head_size, may_repeat=True)

    def mlp_part(self) -> Part:
        return Part("hidden units of an MLP", self.mlp_width, may_pad=True)

    def owner_of(self, depth: int) -> int:
        return self.cache_owners[depth] if self.cache_owners else depth

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(kind, Recurrent) for kind in self.layers)


def run_layers(
    layers: Iterable[Any],
    kinds: Sequence[LayerKind],
    x: Any,
    span: Span,
    cache: Cache,
    cache_owners: Sequence[int] = (),
) -> tuple[Any, Cache]:
    """Passes x through consecutive layers, and gives it with their new caches."""
    spans, updated = {kind: span.seen_by(kind) for kind in dict.fromkeys(kinds)}, list[LayerCache]()
    for depth, (layer, kind, own) in enumerate(zip(layers, kinds, cache, strict=True)):
        if span.chunk is not None:  # or XLA could widen every layer's weights at the start, and hold them all
            layer, x = jax.lax.optimization_barrier((layer, x))
        if not cache_owners or cache_owners[depth] == depth:
            x, own = layer(x, spans[kind], own)
        else:
            x, _ = layer(x, spans[kind], updated[cache_owners[depth]])
        updated.append(own)
        span.tap(depth, jax.tree.leaves(x)[0])
    return x, updated


class Decoder(nnx.Module):
    """A decoder-only language model. A family subclasses this in a file of its own under families/.

    A layer is called as ``layer(x, span, layer_cache)``, and returns the new x and the new layer cache.
    One that borrows another's cache gets it as that layer left it, and cannot change it.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # the values of model_type in config.json that it serves
    stored_layers: ClassVar[str] = "layers"  # what checkpoints call the list of layers
    stores_out_in: ClassVar[bool] = True  # checkpoints hold its matrices transposed, as torch.nn.Linear does
    holds_out_in: ClassVar[bool] = False  # and so does the device, where by default they are [in, out]
    unused_tensors: ClassVar[str] = r"\.rotary_emb\.inv_freq$"  # a pattern for stored tensors to pass over
    # Its layers compute rightly on one device's shard of their matrices. A subclass must say so again.
    is_shardable: ClassVar[bool] = False

    layers: nnx.List
    quantize: str | None = None  # names the formats of its matrices, if any is not plain

    def __init__(self, config: Config, make: Factory) -> None:
        self.config = config
        self.lm_head = None if config.tied else make.gathering(config.width, config.vocabulary)
        self.tokenizer: Tokenizer | None = None
        self.stop_tokens: tuple[int, ...] = ()
        self.sampling_defaults, self.token_bans = SamplingDefaults(), TokenBans()
        self.origin = Origin()

    @classmethod
    def read_config(cls, settings: Settings) -> Config:
        raise NotImplementedError

    @classmethod
    def arrange(cls, stored: dict[str, Any], config: Config) -> dict[str, Any]:
        """A checkpoint's tensors by their keys, renamed or rearranged to suit the model."""
        return stored

    @property
    def token_table(self) -> Embedding:
        raise NotImplementedError

    @property
    def head(self) -> Embedding:
        return self.token_table if self.lm_head is None else self.lm_head

    def embed(self, tokens: jax.Array, positions: jax.Array) -> Any:
        """[B, T] tokens at [B, T] positions, as the first layer's input [B, T, width].

        It may be any pytree that the layers pass on, and that final_norm takes. Its first leaf is then
        the residual stream, which drafts read.
        """
        raise NotImplementedError

    def final_norm(self, x: Any) -> jax.Array:
        raise NotImplementedError

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, cache: Cache, pages: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        """Feeds tokens [B, T], each row from its own position [B]. Gives logits [B, T, V] and the new cache.

        With pages [B, N], the cache is a pool, and each row's slots lie in the pages that it lists.
        The caller keeps tokens within the vocabulary, and position + T within the cache.
        """
        if offered := offered_span(self, tokens, positions):
            return self.forward(tokens, offered, cache)
        if self.devices > 1 and not is_on_a_shard():
            # A megakernel takes a `shard_map` only with nothing around it, such as the mask.
            return self._on_each_shard(
                lambda shard, cache: Decoder.__call__(shard, tokens, positions, cache, pages), cache
            )
        span = Span.causal(positions, tokens.shape[1], capacity_of(cache, pages), pages)
        return self.forward(tokens, span._replace(lengths=span.positions[:, -1] + 1), cache)

    def forward(self, tokens: jax.Array, span: Span, cache: Cache) -> tuple[jax.Array, Cache]:
        """The forward pass, under any mask. A recurrent layer sees all earlier tokens, whatever the mask."""
        if self.devices > 1 and not is_on_a_shard():
            # Not shard.forward, which would apply a subclass's override a second time.
            return self._on_each_shard(
                lambda shard, cache: Decoder.forward(shard, tokens, span, cache), cache
            )
        config, x = self.config, self.embed(tokens, span.positions)
        x, updated = run_layers(self.layers, config.layers, x, span, cache, config.cache_owners)
        if span.sampled is not None:
            x = jax.tree.map(lambda rows: rows[: span.sampled], x)
        return self.logits(x), updated

    def _on_each_shard(self, run: Callable[[Decoder, Cache], Any], cache: Cache) -> tuple[jax.Array, Cache]:
        weights, structure = jax.tree.flatten(self)
        return Devices(self.devices).map(
            lambda weights, cache: run(jax.tree.unflatten(structure, weights), cache),
            (weight_specs(self), BY_HEAD),
            (WHOLE, BY_HEAD),
        )(weights, cache)

    def logits(self, x: Any) -> jax.Array:
        return soft_cap(as_head(self.head, self.final_norm(x)), self.config.logit_cap)

    @property
    def vocabulary(self) -> int:
        return self.config.vocabulary

    @property
    def context(self) -> int:
        return self.config.context

    @property
    def devices(self) -> int:
        """How many share its weights and its cache."""
        return devices_of((self.token_table, self.lm_head))

    @property
    def dtype(self) -> jnp.dtype:
        table = self.token_table
        return table.dtype if isinstance(table, Linear) else jnp.dtype(table.embedding.dtype)

    def lookup_tables(self) -> list[nnx.Embed]:
        """The tables of which a token reads one row: all but an embedding that is also the head."""
        tables = [child for child in vars(self).values() if isinstance(child, nnx.Embed)]
        return [table for table in tables if not (self.config.tied and table is self.token_table)]

    def kv_shape(self, depth: int) -> tuple[int, int]:
        """The number and the size of the heads in a layer's cache."""
        return self.config.kv_heads, self.config.head_size

    def cache_shapes(self, batch: int, capacity: int, kv_cache_dtype: str | None = None) -> Cache:
        def shapes(depth: int, kind: LayerKind) -> LayerCache:
            if isinstance(kind, Stateless) or self.config.owner_of(depth) != depth:
                return ()
            if isinstance(kind, Recurrent):
                memory = kind.memory and abstract((batch, *kind.memory), jnp.float32)
                return State(abstract((batch, *kind.inputs), self.dtype), memory)
            heads, size = self.kv_shape(depth)
            heads = max(heads, self.devices)  # devices that share a head each keep a copy
            return (abstract((batch, heads, capacity, size), self.dtype, kv_cache_dtype),) * 2

        return [shapes(depth, kind) for depth, kind in enumerate(self.config.layers)]

    def empty_cache(
        self, batch: int, capacity: int, kv_cache_dtype: str | None = None, *, rows: int | None = None
    ) -> Cache:
        """For a pool, batch is the number of pages and capacity is their size. Recurrent state has no
        pages, so it then needs the number of rows. kv_cache_dtype may be "fp8" or "int8".
        """
        shapes = caches.with_state_rows(self.cache_shapes(batch, capacity, kv_cache_dtype), rows or batch)
        by_head = Devices(len(first_devices(self.devices))).shardings(BY_HEAD)
        return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype, device=by_head), shapes)

    @classmethod
    def abstract(
        cls,
        config: Config,
        dtype: DTypeLike,
        devices: int = 1,
        is_quantised: bool = False,
    ) -> Decoder:
        """The model with shapes in place of weights, all still plain: it takes no memory."""
        require_count(devices)
        if devices > 1 and config.is_recurrent:
            raise ValueError(
                f"{cls.__name__} has recurrent layers, which cannot be split among devices: use one device."
            )
        if devices > 1 and not vars(cls).get("is_shardable"):
            raise ValueError(
                f"{cls.__name__} cannot be split among devices, since its class does not set is_shardable: "
                "use one device."
            )
        storage = cls.holds_out_in, int(devices), is_quantised
        return nnx.eval_shape(lambda: cls(config, Factory(dtype, nnx.Rngs(0), *storage)))
