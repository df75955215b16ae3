"""What every draft offers. The model that it drafts for is its target, and is passed to each call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..decoder import Cache, Decoder
from ..families.llama import LlamaConfig
from ..layers import Embedding, Factory, RMSNorm, as_head, look_up, scaled
from ..layers.attention import LayerKind, Span, soft_cap, store_kv
from ..parallel import Devices, devices_of
from .serving import Offsets, cast, cheapen
from .targets import Offer, offer_of


@dataclass(frozen=True, kw_only=True)
class DraftConfig(LlamaConfig):
    """The draft's own layers. `vocabulary` and `width` are the target's too."""

    tapped_layers: tuple[int, ...] | None  # None where they follow from the target's depth
    draft_vocabulary: int  # the rows of its head
    has_embedding: bool = False  # of its own; without, it uses the target's
    has_head: bool = False
    logit_scale: float = 1.0
    target_layers: int | None = None
    target_name: str | None = None


class Draft(nnx.Module):
    """Its methods run wherever the target's forward pass does. With several devices, each runs all of it."""

    # For the loader, as in a Decoder.
    stored_layers: ClassVar[str] = "layers"
    stores_out_in: ClassVar[bool] = True
    unused_tensors: ClassVar[str] = rf"{Decoder.unused_tensors}|(^|\.)(d2t|t2d)$|^verifier_(norm|lm_head)\."
    devices: ClassVar[int] = 1

    layers: nnx.List
    norm: RMSNorm
    quantize: str | None = None

    def __init__(self, config: DraftConfig, make: Factory) -> None:
        self.config, width, rows = config, config.width, config.draft_vocabulary
        self.embed_tokens = nnx.data(
            make.embedding(config.vocabulary, width) if config.has_embedding else None
        )
        self.lm_head = nnx.data(make.linear(width, rows) if config.has_head else None)
        self.d2t = nnx.data(Offsets(jnp.zeros(rows, jnp.int32)) if rows < config.vocabulary else None)
        self.norm = config.norm(width, make)

    @classmethod
    def abstract(cls, config: DraftConfig, dtype: DTypeLike) -> Self:
        """With shapes in place of weights."""
        return nnx.eval_shape(lambda: cls(config, Factory(dtype, nnx.Rngs(0))))

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose outputs it reads, counted from 0."""
        if self.config.tapped_layers is None:
            raise ValueError(
                "This draft's taps follow from its target's depth: call for_target(target) first."
            )
        return self.config.tapped_layers

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return self.config.layers

    @property
    def vocabulary(self) -> int:
        """The target's."""
        return self.config.vocabulary

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.norm.scale.dtype)

    @property
    def token_table(self) -> Embedding | None:
        return self.embed_tokens

    def empty_cache(self, pages: int, page_size: int) -> Cache:
        shape = (pages, self.config.kv_heads, page_size, self.config.head_size)
        return [(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.kinds]

    def require_target(self, target: Any) -> None:
        """Raises ValueError if the draft was made for another model."""
        self._taps_of(offer_of(target))

    def for_target(self, target: Any) -> Self:
        """A copy that is ready for this target: with its taps settled, in its dtype and on its devices."""
        offer, draft = offer_of(target), nnx.clone(self)
        draft.config = replace(self.config, tapped_layers=self._taps_of(offer))
        cast(draft, offer.dtype)
        return draft if devices_of(target) == 1 else Devices(devices_of(target)).put(draft)

    def for_serving(self, target: Any) -> Self:
        """As `for_target`, but quantised and with a smaller head. A draft cannot change the answer."""
        draft = self.for_target(target)
        cheapen(draft, target)
        return draft

    def fuse(self, target: Any, tapped: Sequence[jax.Array]) -> jax.Array:
        """The features [B, T, width] of some positions, from each tap's output there [B, T, width]."""
        raise NotImplementedError

    def store(
        self, target: Any, features: jax.Array, following: jax.Array, span: Span, cache: Cache
    ) -> Cache:
        """Writes the keys and values of the span's positions. following [B, T] is the token after each."""
        x, spans = self._context(target, features, following), self._by_kind(span)
        updated = []
        for layer, kind, own in zip(self.layers, self.kinds, cache, strict=True):
            _, keys, values = layer.self_attn.project(x, span)  # compilers drop the queries
            updated.append(store_kv(keys, values, spans[kind], own))
        return updated

    def logits(self, target: Any, hidden: jax.Array) -> jax.Array:
        """For hidden [..., width], the scores [..., draft vocabulary]."""
        config, logits = self.config, as_head(target.head if self.lm_head is None else self.lm_head, hidden)
        logits = logits if config.logit_scale == 1 else scaled(logits, config.logit_scale)
        return soft_cap(logits, config.logit_cap)

    def token_ids(self, ids: jax.Array) -> jax.Array:
        """The target's tokens for some places in the draft's logits."""
        return ids if self.d2t is None else ids + jnp.take(self.d2t[...], ids, mode="clip")

    def heads(self) -> list[tuple[nnx.Module, str]]:
        """Where each matrix lies that has a row for each of the draft's tokens."""
        return [(self, "lm_head")]

    def default_taps(self, layers: int) -> tuple[int, ...]:
        """For a config that names none."""
        raise NotImplementedError

    def _context(self, target: Any, features: jax.Array, following: jax.Array) -> jax.Array:
        """What every layer projects into keys and values."""
        raise NotImplementedError

    def _embed(self, target: Any, tokens: jax.Array) -> jax.Array:
        """The table's rows as they are, without what the target's family does to them."""
        table = target.token_table if self.embed_tokens is None else self.embed_tokens
        return look_up(table, tokens).astype(self.dtype)

    def _by_kind(self, span: Span) -> dict[LayerKind, Span]:
        """All layers have their pages in one pool."""
        span = span._replace(window_pages=None)
        return {kind: span.seen_by(kind) for kind in dict.fromkeys(self.kinds)}

    def _taps_of(self, offer: Offer) -> tuple[int, ...]:
        config = self.config
        taps = config.tapped_layers or self.default_taps(config.target_layers or offer.layers)
        sizes = {
            "a width of {:,}": (config.width, offer.width),
            "a vocabulary of {:,}": (config.vocabulary, offer.vocabulary),
            "{:,} layers": (config.target_layers or offer.layers, offer.layers),
        }
        faults = [
            f"{size.format(wanted)}, not {found:,}"
            for size, (wanted, found) in sizes.items()
            if wanted != found
        ]
        if not faults and (absent := [tap for tap in taps if tap not in offer.taps]):
            faults.append(f"the output of layer {absent[0]}, and this one has {offer.layers} layers")
        if not (offer.has_tables or (config.has_embedding and config.has_head)):
            faults.append("an embedding and a head to share, as a loaded checkpoint has")
        if faults:
            made_for = config.target_name or "another model"
            raise ValueError(f"The draft was made for {made_for}: it needs {'; '.join(faults)}.")
        return taps


class BlockDraft(Draft):
    """Proposes several positions in one pass."""

    @property
    def depth(self) -> int:
        """The most draft tokens of one pass."""
        raise NotImplementedError

    def __call__(
        self,
        target: Any,
        anchors: jax.Array,
        positions: jax.Array,
        cache: Cache,
        pages: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        """From the texts' last tokens [B] at positions [B], gives hidden [B, depth, width] and the cache.

        hidden[:, i] predicts position + 1 + i. Every earlier position must have been stored. The block's own
        keys overwrite up to depth + 1 slots from `positions` on.
        """
        raise NotImplementedError

    def with_depth(self, depth: int) -> Self:
        """The same weights, with a shorter block."""
        raise NotImplementedError

    def transition(self, previous_tokens: jax.Array) -> jax.Array | None:
        """What to add to a position's logits, given the target's token before it. None if nothing."""
        return None

    def confidence(self, hidden: jax.Array, previous_tokens: jax.Array) -> jax.Array | None:
        """The float32 probability [...] that a position is accepted if those before it are, or None."""
        return None


class AutoregressiveDraft(Draft):
    """Proposes one position in each pass. Slot i holds the features of position i with token i + 1."""

    def __call__(
        self, target: Any, features: jax.Array, following: jax.Array, span: Span, cache: Cache
    ) -> tuple[jax.Array, jax.Array, Cache]:
        """Stores and attends. Gives the features of the next positions, hidden for `logits`, and the cache.

        All but following [B, T] are [B, T, width]. The logits are for the token after `following`.
        """
        raise NotImplementedError
