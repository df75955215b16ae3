"""The engine's options. Each is declared, described and checked here, for whichever function takes it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypeVar

import jax

from jax_mpk.models import Decoder
from jax_mpk.models.drafts import Draft
from jax_mpk.models.quantisation.cache_dtypes import checked_cache_dtype

from .checks import is_number, positive

ENGINES = ("mpk", "xla")
MAX_BATCH = 256  # requests in a step, and also its tokens
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
METHODS = ("lookup", "mtp")
MAX_TREE_SIZE, DEFAULT_TREE_SIZE, LEARNED_TREE_SIZE = 64, 8, 16
PAGE_SIZE = 64

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True, eq=False)
class RunOptions:
    """How a model is run.

    kv_cache_dtype: "fp8" or "int8" keeps keys and values in a byte each, which can change the text.
        None or "auto" keeps them in the model's dtype.
    engine: "mpk" runs each step as a megakernel; "xla" leaves it to XLA.
    speculate: "lookup" takes draft tokens from earlier in the text, and verifies several in one step.
        "mtp" takes them from the head for that in the model's checkpoint.
    draft: proposes them instead: DFlash, DSpark, EAGLE-3, or a smaller model with the same tokenizer.
    tree_size: the most tokens of one request in such a step, from 2 to 64. The default is 16 for a learned
        draft or an MTP head, and otherwise 8.
    guess_cost: what such a step costs, in plain steps. By default it is measured. Steps are plain while
        draft tokens gain less than that, so 1 or less always speculates.
    logprobs_mode: "raw_logprobs" are the model's own. "processed_logprobs" are those of the distribution that
        was sampled, after bans, grammars, biases, penalties, the temperature, top-k, top-p and min-p.
    device: the one to run on. By default the first that holds the weights, or a part of each.
    fallback: leaves to XLA what a kernel cannot run, and the collectives of a model on several devices.
    """

    kv_cache_dtype: str | None = None
    engine: str = "mpk"
    speculate: str | None = None
    draft: Decoder | Draft | None = None
    tree_size: int | None = None
    guess_cost: float | None = None
    logprobs_mode: str = "raw_logprobs"
    device: Any = None
    fallback: bool = False

    def __post_init__(self) -> None:
        require_engine(self.engine)
        if self.device is not None and self.device not in jax.local_devices():
            raise ValueError(f"device must be one of jax.local_devices(), not {self.device!r}.")
        if self.logprobs_mode not in LOGPROBS_MODES:
            raise ValueError(
                f"logprobs_mode must be {' or '.join(LOGPROBS_MODES)}, not {self.logprobs_mode!r}."
            )
        object.__setattr__(self, "kv_cache_dtype", checked_cache_dtype(self.kv_cache_dtype))
        require_speculation(self.speculate, self.draft is not None, self.tree_size, self.guess_cost)

    @property
    def tree_nodes(self) -> int:
        """The most tokens of one request in a step that speculates, or 0 if none does."""
        if not self.speculate and self.draft is None:
            return 0
        is_learned = self.speculate == "mtp" or isinstance(self.draft, Draft)
        return int(self.tree_size or (LEARNED_TREE_SIZE if is_learned else DEFAULT_TREE_SIZE))

    @property
    def always_speculates(self) -> bool:
        return self.guess_cost is not None and self.guess_cost <= 1


@dataclass(frozen=True, kw_only=True, eq=False)
class EngineConfig(RunOptions):
    """An engine's sizes.

    max_batch: the most requests that decode together, up to 256. By default it follows from the GPU's
        memory. It is 16 on a CPU.
    context: the most tokens in a request, prompt included. By default the model's, if that fits.
    cache_tokens: the KV cache's size. By default, every request's whole context, or most of the memory.
    page_size: the tokens in a page of the KV cache.
    prefill_chunk: the most tokens that XLA prefills before the running requests go on.
        With None, all that can be admitted is prefilled first, in chunks as large as memory allows.
    batch_sizes: those below max_batch get a kernel, as it does. A batch is padded to the next.
        If 64 is among them, so are its multiples.
    step_tokens: the most tokens in a step that prefills too, up to 256. With 0, only XLA prefills.
        By default 256 in an engine that has warmed up, where the GPU and the model suit it, and otherwise 0.
    """

    max_batch: int | None = None
    context: int | None = None
    cache_tokens: int | None = None
    page_size: int = PAGE_SIZE
    prefill_chunk: int | None = 2048
    batch_sizes: Iterable[int] = (1, 4, 8, 16, 32, 64)  # on a GPU, four rows cost little more than two
    step_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_batch", "context", "cache_tokens", "page_size", "prefill_chunk"):
            if (value := getattr(self, name)) is not None or name == "page_size":
                object.__setattr__(self, name, positive(name, value))
        object.__setattr__(self, "batch_sizes", [positive("A batch size", size) for size in self.batch_sizes])
        require_batch(self.max_batch or 1)
        tokens = self.step_tokens
        if tokens is not None and not (
            is_number(Integral, tokens) and tokens != 1 and 0 <= tokens <= MAX_BATCH
        ):
            raise ValueError(
                f"step_tokens must be 0, or a whole number from 2 to {MAX_BATCH}, not {tokens!r}."
            )
        if tokens and self.always_speculates:
            raise ValueError("step_tokens needs plain steps, which a guess cost of 1 or less rules out.")


def require_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"The engine must be {' or '.join(ENGINES)}, not {engine!r}.")


def require_batch(batch: int) -> None:
    if not 1 <= batch <= MAX_BATCH:
        raise ValueError(f"A batch must have 1 to {MAX_BATCH} rows, not {batch}.")


def require_speculation(speculate: str | None, has_draft: bool, size: int | None, cost: float | None) -> None:
    if speculate not in (None, *METHODS):
        raise ValueError(f"Speculation without a draft is by 'mtp' or 'lookup', not {speculate!r}.")
    if speculate and has_draft:
        raise ValueError(f"Speculation by {speculate} and by a draft cannot be combined: choose one.")
    if size is not None and not (speculate or has_draft):
        raise ValueError("A tree size needs speculation: ask for lookup, or give a draft model.")
    if size is not None and not (isinstance(size, Integral) and 2 <= size <= MAX_TREE_SIZE):
        raise ValueError(f"The tree size must be a whole number from 2 to {MAX_TREE_SIZE}, not {size!r}.")
    if cost is not None and not (speculate or has_draft):
        raise ValueError("A guess cost needs speculation: ask for lookup, or give a draft model.")
    if cost is not None and not (is_number(Real, cost) and 0 <= cost < math.inf):
        raise ValueError(f"The guess cost must be a finite number, 0 or more, not {cost!r}.")


def takes(*kinds: type) -> Callable[[Function], Function]:
    """Shows these dataclasses' fields in place of a function's `**options`, in its signature and its help."""

    def declare(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        more = [
            inspect.Parameter(
                each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type
            )
            for kind in kinds
            for each in fields(kind)
            if each.name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *more])
        described = [function, *(base for kind in kinds for base in kind.__mro__[:-1])]
        function.__doc__ = "\n\n".join(inspect.cleandoc(each.__doc__) for each in described if each.__doc__)
        return function

    return declare


def split_options(options: Mapping[str, Any], *kinds: type) -> list[Any]:
    """One of each dataclass, from the options that name its fields."""
    names = [{each.name for each in fields(kind)} for kind in kinds]
    if unknown := options.keys() - set().union(*names):
        raise TypeError(f"There is no option {min(unknown)!r}.")
    return [
        kind(**{name: options[name] for name in own & options.keys()})
        for kind, own in zip(kinds, names, strict=True)
    ]
