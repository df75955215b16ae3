"""`Engine`: takes requests from any thread, and lets one thread at a time run them."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any

import jax

from .batches import complete, requests_for
from .config import EngineConfig, split_options, takes
from .core import EngineCore, Status
from .own import StepModel
from .own.options import require_options
from .own.rewinding import rewinding
from .prompts import Prompt
from .request import Request
from .request_options import RequestOptions
from .rollouts import Rollouts, listed_prompts, progress_bar
from .runner.placement import device_for, placed, running_on
from .runner.versions import Versions
from .sampling import Sampling
from .sampling.grammars import vocabulary_of
from .served import Served, require_served
from .speculation.checks import require_draft, require_tree
from .speculation.serving import draft_of
from .statistics import Statistics, Totals
from .updates import Updater

_POLL_SECONDS = 0.005
_IDLE_SECONDS = 0.2  # without a request, after which the next is not likely to come at once


class Engine:
    """Runs many requests at once on one model. Every method may be called from any thread.

    Whoever waits for a request runs the engine meanwhile. Inside `with engine:`, a thread of its own does.
    A request runs the model as it was at `submit`, and waits for any requests on earlier weights to end.
    """

    @takes(EngineConfig)
    def __init__(self, model: Served, **options: Any) -> None:
        """The model is from jax_mpk.load, or your own with the members of `jax_mpk.generation.Served`."""
        require_served(model)
        config: EngineConfig = split_options(options, EngineConfig)[0]
        if isinstance(model, StepModel):
            require_options(config)
        self._device = device_for(model, config.device)
        require_tree(model, config.tree_nodes)
        if (draft := draft_of(model, config)) is not None:
            require_draft(model, draft)
        self.model, self._config = model, config
        self._updater: Updater | None = None
        served = [each for each in (self._as_served(model), draft) if each is not None]
        self._versions = Versions(served, config.kv_cache_dtype)
        with running_on(self._device):
            self._core = EngineCore(self._versions, config, self._device)
        self.max_batch = self._core.max_batch
        self._turn = threading.Lock()  # held by whoever runs the engine
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def context(self) -> int:
        return self._core.context

    def _as_served(self, model: Served) -> Served:
        if not (isinstance(model, StepModel) and self._config.speculate):
            return model
        with running_on(self._device):
            return rewinding(model, partial(placed, device=self._device))

    @contextmanager
    def _my_turn(self) -> Iterator[None]:
        with self._turn, running_on(self._device):
            yield

    def submit(self, prompt: Prompt, **options: Any) -> Request:
        """Queues text, token ids or a list of chat messages. The options are those of `Request`."""
        return self.add(Request(self.model, prompt, **options))

    def add(self, request: Request) -> Request:
        """Queues a request that was made for this engine's model."""
        self.check(request)
        with running_on(self._device):
            self._core.add(request, self._wait)
        self._woken.set()
        return request

    @takes(RequestOptions, Sampling)
    def rollout(
        self,
        prompts: Any,
        *,
        n: int = 1,
        prompt_mask: Any = None,
        pad: int = 0,
        progress: bool | None = None,
        **options: Any,
    ) -> Rollouts:
        """Samples each prompt n times, by default at temperature 1. Gives tokens and logprobs as arrays.

        The first call compiles all that later ones of its size need, whatever their prompts.

        Args:
            prompts: a list of texts, conversations or lists of token ids; or an array [prompts, tokens].
            prompt_mask: for such an array, which of its tokens are no padding.
            pad: the token that fills each row after its text.
            progress: shows a bar. By default, where stderr is a terminal.
        """
        defaults = {"temperature": 1.0, "logprobs": 0}
        options |= {name: value for name, value in defaults.items() if options.get(name) is None}
        asked, sampling = split_options(options, RequestOptions, Sampling)
        requests = requests_for(self.model, listed_prompts(prompts, prompt_mask), n, asked, sampling)
        for request in requests:
            self.check(request)
        with self._my_turn():
            self._core.warm_up_for(requests)
        with progress_bar(len(requests), progress) as on_done:
            return Rollouts.of(complete(self, requests, None, None, on_done), asked.max_tokens, pad)

    def update_weights(self, weights: Any) -> None:
        """Later requests run these, and reuse no prefix of earlier ones. `model` is then a new object.

        They are a StepModel's pytree of weights, a model like this one, or an `nnx.State` with some of its
        variables. Floats are cast to the model's dtypes. Nothing that lies on the device already is copied.
        A `jax.ShapeDtypeStruct` in a weight's place lets go of it until the next update.
        """
        held, structure = jax.tree.flatten(self.model)
        if not (self._updater and self._updater.serves(structure)):
            self._updater = Updater(self.model)
        with jax.set_mesh(None):
            model = self._updater.updated(held, weights)
        self._versions.replace_model(self._as_served(model))
        self.model = model

    def check(self, request: Request) -> None:
        """Raises ValueError if this engine cannot serve the request."""
        if len(request.prompt) + bool(request.max_tokens) > self.context:
            whose = "model's" if self.context == self.model.context else "engine's"
            raise ValueError(
                f"The prompt has {len(request.prompt):,} tokens, which leaves no room in the {whose} context "
                f"of {self.context:,}: shorten it."
            )

    def prepare(self, requests: Sequence[Request]) -> None:
        """Compiles the kernel that the first of these would run together, and allocates the KV cache."""
        with self._my_turn():
            self._core.prepare(requests)

    def warm_up(self, *, background: bool = False) -> None:
        """Compiles and runs all that any request can need. Nothing is compiled after it.

        With `background`, it returns once one general kernel and one prefill program can serve any request.
        Threads compile the quicker ones, until the engine's `with` ends, and no request waits for them.
        """
        with self._my_turn():
            self._core.warm_up(self._woken.set if background else None)
            with suppress(ValueError):  # a request with a grammar is told why
                vocabulary_of(self.model)

    def release(self) -> None:
        """Gives the KV cache's memory back until the next request. Unfinished requests are recomputed."""
        with self._my_turn():
            self._core.release()

    def step(self) -> bool:
        """Sends one batch or finishes one, and says whether there was any."""
        with self._my_turn():
            return self._core.step()

    @property
    def is_prefilling(self) -> bool:
        """Whether some request's prompt has yet to be prefilled."""
        return self._core.is_prefilling

    def status(self) -> Status:
        return self._core.status()

    def statistics(self, since: Totals, reused_tokens: int) -> Statistics:
        return self._core.statistics(since, reused_tokens)

    def __enter__(self) -> Engine:
        if self._thread is not None:
            raise RuntimeError("The engine's thread is running already.")
        self._thread = threading.Thread(target=self._run, name="jax_mpk engine", daemon=True)
        self._thread.start()
        atexit.register(self._abandon)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        """Finishes every request, or after an error cancels them."""
        atexit.unregister(self._abandon)
        self._stop(cancels=error is not None)

    def _abandon(self) -> None:
        """If Python ends inside the `with`: a thread that is still in JAX would abort the process."""
        self._stop(cancels=True)

    def _stop(self, cancels: bool) -> None:
        thread, self._thread = self._thread, None
        self._woken.set()
        self._core.stop_compiling()
        if thread is not None:
            thread.join()
        if cancels:
            with self._turn:
                self._core.cancel_all()
        while self.step():
            pass

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._thread is None:
                return
            if self.step():
                if self._core.spare_seconds:
                    self._woken.wait(self._core.spare_seconds)
            elif not self._woken.wait(_IDLE_SECONDS if self._core.can_rehearse else None):
                while self._core.can_rehearse and self._thread is not None:
                    with self._my_turn():
                        self._core.rehearse_next()

    def _wait(self, updated: threading.Event) -> None:
        if self._thread is not None:
            updated.wait(1)  # the thread may be told to stop meanwhile
        elif self._turn.acquire(timeout=_POLL_SECONDS):  # another waiter may bring the news first
            try:
                with running_on(self._device):
                    self._core.step()
            finally:
                self._turn.release()
