"""`Rollout`: what Tunix's learners sample from."""

from __future__ import annotations

import itertools
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.common import compute_per_token_logps
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput
from tunix.rl.utils import get_pytree_mesh_info

from jax_mpk.generation import Sampling
from jax_mpk.generation.config import EngineConfig, split_options

from .replicas import Replicas
from .resharding import resharded
from .step import Policy

_SET_BY_TUNIX = {"context": "kv_cache_size", "logprobs_mode": "temperature", "device": "data_parallel_size"}


class Rollout(BaseRollout):
    """A rollout engine for Tunix: `ClusterConfig(rollout_engine=Rollout)`.

    `functools.partial(Rollout, ...)` passes on `chunks`, as for `step_model`, and any options of `Engine`.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        chunks: bool | None = None,
        **options: Any,
    ) -> None:
        config = rollout_config or RolloutConfig()
        _require_supported(config)
        for name in sorted(options.keys() & _SET_BY_TUNIX.keys()):
            raise TypeError(
                f"Rollout takes no {name}: that follows from RolloutConfig.{_SET_BY_TUNIX[name]}."
            )
        split_options(options, EngineConfig)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        # On the trainer's mesh these are its own variables. The learner sees that, and never sends an update.
        self._graph, self._state = nnx.split(rollout_actor)
        if mesh is not None and not mesh.empty and mesh != get_pytree_mesh_info(self._state):
            self._state = _moved(self._state, mesh, config.data_type)
        self._replicas = Replicas(_devices(self._state, mesh, config.data_parallel_size), options)
        self._chunks, self._context = chunks, config.kv_cache_size
        self._calls = itertools.count()

    def generate(self, prompts: list[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        """A completion of each prompt, without its stop token."""
        config, pad = rollout_config, self.pad_id()
        _require_supported(config)
        if kwargs:
            raise TypeError(f"jax_mpk's rollout takes text alone, and no {min(kwargs)}.")
        padded = self._left_padded([prompts] if isinstance(prompts, str) else prompts, config)
        context = max(self._context, config.kv_cache_size)
        if padded.shape[1] + config.max_tokens_to_generate > context:
            raise ValueError(
                f"Prompts of {padded.shape[1]:,} tokens and {config.max_tokens_to_generate:,} new ones "
                f"do not fit a kv_cache_size of {context:,}."
            )
        sampling = _sampling(config, next(self._calls))
        stops = list(config.eos_tokens or [self.eos_id()])
        temperature = 1 if sampling.greedy else config.temperature
        policy = Policy(self._graph, self._state, temperature, pad, context, self._chunks)
        unpadded = [row[row != pad].tolist() for row in padded]  # Tunix hides a pad token wherever it is
        options = {"max_tokens": config.max_tokens_to_generate, "stop_tokens": stops}
        samples = self._replicas.sample(policy, unpadded, sampling, **options)
        ends = [len(tokens) - (tokens[-1] in stops) for tokens, _ in samples]
        tokens = [own[:end] for (own, _), end in zip(samples, ends, strict=True)]
        logprobs = [own[:end].tolist() for (_, own), end in zip(samples, ends, strict=True)]
        return RolloutOutput(
            text=[self._tokenizer.decode(own.tolist()) for own in tokens],
            logits=[],
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(self, prompt_tokens: Array, completion_tokens: Array) -> Array:
        """By the trainer's own pass, so that a ratio of two policies starts at 1."""
        ids = {"pad_id": self.pad_id(), "eos_id": self.eos_id()}
        return compute_per_token_logps(self._graph, self._state, prompt_tokens, completion_tokens, **ids)

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes all of the model's variables or some, such as its adapters. The trainer's are left alone.

        With `filter_types` they come from the trainer, and are moved to the rollout's mesh. Without, Tunix
        has placed them itself, perhaps to offload them.
        """
        variables = dict(nnx.to_flat_state(self._state))
        for path, given in nnx.to_flat_state(params):
            name = ".".join(map(str, path))
            if (own := variables.get(path)) is None:
                raise ValueError(f"The rollout's model has no variable {name}.")
            if given is own:
                continue
            value = given.get_raw_value() if isinstance(given, nnx.Variable) else given
            if value.shape != own.shape:
                raise ValueError(
                    f"{name} has the shape {own.shape} in the rollout's model, not {value.shape}."
                )
            value = value if value.dtype == own.dtype else value.astype(own.dtype)
            variables[path] = own.replace(value if filter_types is None else resharded(value, own.sharding))
        self._state = nnx.from_flat_state(variables)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return nnx.merge(self._graph, self._state)

    def _left_padded(self, prompts: list[str], config: RolloutConfig) -> np.ndarray:
        """If a prompt is over max_prompt_length, all are padded to a power of two, and none is cut."""
        if not len(prompts):
            raise ValueError("There are no prompts.")
        tokenizer = self._tokenizer
        start = [bos] if (bos := tokenizer.bos_id()) else []
        ids = {text: tokenizer.dedup_bos_ids(start + tokenizer.encode(text)) for text in set(prompts)}
        longest, width = max(map(len, ids.values())), config.max_prompt_length
        if width is None or width < longest:
            width = 1 << (longest - 1).bit_length()
        return np.array(
            [[self.pad_id()] * (width - len(ids[text])) + ids[text] for text in prompts], np.int32
        )


def _require_supported(config: RolloutConfig) -> None:
    for name in ("tensor_parallel_size", "expert_parallel_size"):
        if getattr(config, name) > 1:
            raise ValueError(
                f"jax_mpk's rollout has the whole model on each device, so {name} cannot be over 1."
            )
    # Other settings for vLLM only size it, but to ignore these would change the samples.
    if config.rollout_vllm_sampling_kwargs:
        raise ValueError("jax_mpk's rollout does not follow rollout_vllm_sampling_kwargs.")


def _sampling(config: RolloutConfig, call: int) -> Sampling:
    """Without a top_p Tunix is greedy. The step applies the temperature."""
    if config.top_p is None or config.temperature == 0:
        return Sampling(temperature=0)
    Sampling(temperature=config.temperature)  # only to check it
    seed = call if config.seed is None else config.seed  # some learners make a call for each sample
    if not isinstance(seed, Integral):
        words = np.asarray(jax.random.key_data(seed))
        seed = int.from_bytes(words.astype(">u4").tobytes()[-8:])  # so that key(5) is the seed 5
    top_k = config.top_k if config.top_k and config.top_k > 0 else None
    return Sampling(temperature=1, top_k=top_k, top_p=min(config.top_p, 1), seed=int(seed) % 2**64)


def _moved(state: nnx.State, mesh: Mesh, dtype: Any) -> nnx.State:
    """New variables on the rollout's own mesh, which the learner then keeps up to date."""

    def move(value: Array, spec: PartitionSpec | None) -> Array:
        is_cast = dtype is not None and jnp.issubdtype(value.dtype, jnp.floating)
        place = NamedSharding(mesh, spec or PartitionSpec(), memory_kind=value.sharding.memory_kind)
        return resharded(value.astype(dtype) if is_cast else value, place)

    return jax.tree.map(move, state, nnx.get_partition_spec(state))


def _devices(state: nnx.State, mesh: Mesh | None, wanted: int) -> list[jax.Device]:
    if mesh is None or mesh.empty:
        devices = sorted(jax.tree.leaves(state)[0].sharding.device_set, key=lambda device: device.id)
    else:
        devices = list(mesh.devices.flat)
    if any(device.process_index != jax.process_index() for device in devices):
        raise ValueError("jax_mpk's rollout runs in one process, but its mesh spans several.")
    if wanted > len(devices):
        raise ValueError(f"data_parallel_size is {wanted}, but the rollout's mesh has only {len(devices)}.")
    return devices[:wanted] if wanted > 0 else devices
