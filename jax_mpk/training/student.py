"""The draft that is trained: a small DSpark, in the layout of speculators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_mpk.models.drafts.dflash import DFlash
from jax_mpk.models.drafts.layouts import read_draft
from jax_mpk.models.layers import Factory
from jax_mpk.models.loading.parameters import wanted_parameters
from jax_mpk.models.settings import Settings

from .corpus import Text
from .teacher import Batch, Teacher

_BLOCK = 8
_WINDOW = 256  # shorter than the texts, so that a long context holds no distance that is new to the draft
_COVERAGE, _MOST_TOKENS = 0.995, 1 << 15
_EMBEDDING, _HEAD, _FC = "embed_tokens.weight", "lm_head.weight", "fc.weight"
_MARKOV_IN, _MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_FIRST_SPREAD = 2.0  # of the logits
_HEAD_INERTIA = 3.0  # a head that starts as the target's moves so many times slower, to keep its rare tokens


class Parameters(NamedTuple):
    """By their names in a checkpoint. A weight is its parameter times its gain.

    Models differ a thousandfold in the sizes of their activations and tables. The gains take that up,
    so that one learning rate suits every parameter of every draft.
    """

    matrices: Any  # [in, out], as Muon takes them
    others: Any  # tables and norms


class Constants(NamedTuple):
    gains: dict[str, jax.Array]
    frozen: dict[str, jax.Array]
    rows: jax.Array  # [vocabulary]: each token's row in the head, or -1


class Student:
    def __init__(
        self,
        teacher: Teacher,
        texts: Sequence[Text],
        layers: int,
        context: int,
        name: str | None,
        dtype: jnp.dtype,
    ) -> None:
        offer, self._dtype = teacher.offer, dtype
        counts = np.bincount(np.concatenate([text.answer for text in texts]), minlength=offer.vocabulary)
        self._kept = _commonest(counts)
        self._tables = teacher.tables(self._kept)
        self.config = _config(teacher, layers, context, name, len(self._kept), self._mask_token(counts))

        config: Any = replace(read_draft(Settings(self.config))[1], has_embedding=True, has_head=True)
        self._names = nnx.eval_shape(lambda: DFlash(config, Factory(dtype, nnx.Rngs(0), out_in=True)))
        wanted = wanted_parameters(self._names)
        self._shapes = {name: want.stored_shape for name, want in wanted.items()}
        for name, want in wanted.items():
            want.parameter.set_value(name)
        self._names.d2t.set_value("d2t")

    def _mask_token(self, counts: np.ndarray) -> int:
        """A rare token with an ordinary embedding: a table's spare rows may be all zeros."""
        rare = np.argsort(counts, kind="stable")[:255]
        rare = rare[counts[rare] == counts.min()]
        if self._tables is None:
            return int(rare[0])
        sizes = np.square(np.asarray(self._tables[0][rare], np.float32)).sum(1)
        return int(rare[np.argsort(sizes, kind="stable")[len(rare) // 2]])

    def initial(self, batch: Batch, seed: int) -> tuple[Parameters, Constants]:
        """On the host. Each layer starts by passing its input on, and the head comes from the target's."""
        generator, (vocabulary, width) = np.random.default_rng(seed), self._shapes[_EMBEDDING]
        gains = {_FC: 1 / _tapped_sizes(batch), _HEAD: _FIRST_SPREAD * width**-0.5}
        gains[_MARKOV_OUT] = _FIRST_SPREAD * self._shapes[_MARKOV_OUT][1] ** -0.5
        frozen: dict[str, Any] = {"d2t": self._kept - np.arange(len(self._kept), dtype=np.int32)}
        parameters, stream = Parameters({}, {}), 1.0
        if self._tables is not None:
            frozen[_EMBEDDING], head = self._tables[0], np.asarray(self._tables[1])
            stream = _size(np.asarray(frozen[_EMBEDDING][self._kept], np.float32))
            head = _whitened(head)
            parameters.others[_HEAD] = head * (_HEAD_INERTIA / _size(head))
            gains[_HEAD] /= _HEAD_INERTIA

        for name, shape in self._shapes.items():
            if name in frozen or name in parameters.others:
                continue
            if len(shape) == 1 or name == _MARKOV_OUT:
                parameters.others[name] = np.full(shape, len(shape) == 1, np.float32)
            elif name in (_EMBEDDING, _HEAD, _MARKOV_IN):
                parameters.others[name] = generator.standard_normal(shape, np.float32)
            elif name.endswith(("o_proj.weight", "down_proj.weight")):
                parameters.matrices[name], gains[name] = np.zeros(shape[::-1], np.float32), stream
            else:
                parameters.matrices[name] = (
                    generator.standard_normal(shape[::-1], np.float32) * shape[1] ** -0.5
                )
        rows = np.full(vocabulary, -1, np.int32)
        rows[self._kept] = np.arange(len(self._kept))
        return parameters, Constants(jax.tree.map(np.float32, gains), frozen, rows)  # type: ignore[arg-type]

    def draft(self, parameters: Parameters, constants: Constants) -> DFlash:
        """It has an embedding and a head, so it needs no target."""
        # A table is looked up in float32, or its gradient would be summed in 16 bits.
        weights = {
            name: weight if name in (_EMBEDDING, _MARKOV_IN) else weight.astype(self._dtype)
            for name, weight in _weights(parameters, constants.gains).items()
        }
        return jax.tree.map((weights | constants.frozen).__getitem__, self._names)

    def tensors(self, parameters: Parameters, constants: Constants) -> dict[str, np.ndarray]:
        """Those of its checkpoint."""
        weights = _weights(*jax.device_get((parameters, constants.gains)))
        tensors = {
            name: np.ascontiguousarray(weight.astype(jnp.bfloat16)) for name, weight in weights.items()
        }
        return tensors | {
            "d2t": np.asarray(constants.frozen["d2t"], np.int64),
            "t2d": np.asarray(constants.rows) >= 0,
        }


def _weights(parameters: Parameters, gains: dict[str, Any]) -> dict[str, Any]:
    stored = {name: matrix.T for name, matrix in parameters.matrices.items()} | parameters.others
    return {name: value * gains[name] if name in gains else value for name, value in stored.items()}


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) or 1.0


def _whitened(head: np.ndarray) -> np.ndarray:
    """A head that can give the same distributions, in a basis where no direction outweighs the others.

    That is not the embedding's basis, so a tied head no longer starts by predicting its input.
    """
    head = head - head.mean(0)
    variances, directions = np.linalg.eigh(head.T @ head)
    return head @ (directions / np.sqrt(variances.clip(0) + variances.mean() / 20 + 1e-30))


def _tapped_sizes(batch: Batch) -> np.ndarray:
    """Each feature's root mean square in the answers. A text's first token has outliers of its own."""
    positions = np.arange(batch.tokens.shape[1])
    is_answer = (positions >= np.asarray(batch.prompt_lengths)[:, None] - 1) & (
        positions < np.asarray(batch.lengths)[:, None]
    )
    sizes = np.sqrt(np.square(np.asarray(batch.tapped)[is_answer].astype(np.float32)).mean(0))
    return np.where(sizes > 0, sizes, 1)


def _commonest(counts: np.ndarray) -> np.ndarray:
    """Never every token, or speculators would put the target's head in place of the trained one."""
    order = np.argsort(-counts, kind="stable")
    needed = int(np.searchsorted(np.cumsum(counts[order]), _COVERAGE * counts.sum())) + 1
    return np.sort(order[: min(-(-needed // 128) * 128, _MOST_TOKENS, len(counts) - 1)]).astype(np.int32)


def _config(
    teacher: Teacher, layers: int, context: int, name: str | None, rows: int, mask_token: int
) -> dict[str, Any]:
    width = teacher.offer.width
    head_size = 128 if width >= 2048 else 64 if width >= 128 else 16
    heads = max(width // head_size, 1)
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": _BLOCK}],
            "verifier": {"name_or_path": name, "architectures": []},
        },
        "dtype": "bfloat16",
        "num_target_layers": teacher.offer.layers,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in teacher.taps],
        "block_size": _BLOCK,
        "sample_from_anchor": True,
        "sliding_window_non_causal": True,
        "mask_token_id": mask_token,
        "draft_vocab_size": rows,
        "markov_rank": min(max(width // 64, 1) * 32, 256),
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
        "transformer_layer_config": {
            "model_type": "qwen3",
            "vocab_size": teacher.offer.vocabulary,
            "hidden_size": width,
            "intermediate_size": max(3 * width // 128, 1) * 128,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": next(heads // group for group in (4, 3, 2, 1) if heads % group == 0),
            "head_dim": head_size,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": context,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
            "layer_types": ["sliding_attention"] * layers,
            "use_sliding_window": True,
            "sliding_window": _WINDOW,
        },
    }
