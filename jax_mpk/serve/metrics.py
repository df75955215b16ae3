"""What /metrics reports, in Prometheus's format. Nothing is done for each token."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import prometheus_client
from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jax_mpk.generation import Engine
from jax_mpk.generation.runner.compiling import is_warming_up

from .writers import Writer

_COMPILED = "/jax/core/compile/backend_compile_duration"
_SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 3) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(_EngineCollector(engine))
        ours: dict[str, Any] = {"namespace": "jax_mpk", "registry": registry}
        self.responses = Counter("responses", "HTTP responses.", ["route", "status"], **ours)
        self._choices = Counter("choices", "Choices that have ended.", ["finish_reason"], **ours)
        self._prompt = Counter("prompt_tokens", "Prompt tokens of finished requests.", **ours)
        self._cached = Counter("cached_tokens", "Those of them that were prefix-cache hits.", **ours)
        self._written = Counter("completion_tokens", "New tokens of choices that have ended.", **ours)
        self._compilations = Counter("compilations", "Programs compiled outside the warm-up.", **ours)
        timed: dict[str, Any] = ours | {"buckets": _SECONDS}
        self._first_token = Histogram("first_token_seconds", "From a request to its first token.", **timed)
        self._token = Histogram("token_seconds", "The mean time of a request's later tokens.", **timed)
        self._request = Histogram("request_seconds", "From a request to its last token.", **timed)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def record(
        self, writer: Writer, unfinished_as: str, arrived: float, first: float | None, last: float
    ) -> None:
        """For a request that has ended, with the times of its first and last tokens."""
        lengths = [len(choice.request.tokens) for choice in writer.choices]
        self._written.inc(sum(lengths))
        for choice in writer.choices:
            self._choices.labels(choice.finish_reason or unfinished_as).inc()
        if first is None or not writer.is_finished:
            return
        usage = writer.usage()
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        self._first_token.observe(first - arrived)
        self._request.observe(last - arrived)
        if max(lengths) > 1:
            self._token.observe((last - first) / (max(lengths) - 1))

    @contextmanager
    def counting_compilations(self) -> Iterator[None]:
        def count(event: str, duration_secs: float, **_: Any) -> None:
            if event == _COMPILED and not is_warming_up():
                self._compilations.inc()

        jax.monitoring.register_event_duration_secs_listener(count)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(count)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status()
        gauges = [
            ("running", "Choices in the batch.", status.running),
            ("waiting", "Choices that wait for a row or for pages.", status.waiting),
            ("pages", "Pages in the KV cache.", status.pages),
            ("pages_held", "Pages that choices hold.", status.pages_held),
            (
                "compiling",
                "Programs that the warm-up has yet to compile, in the background.",
                status.compiling,
            ),
        ]
        if memory := jax.local_devices()[0].memory_stats():  # a CPU has none
            gauges.append(
                ("device_bytes", "The device's memory that JAX has in use.", memory["bytes_in_use"])
            )
        counters = [
            ("preemptions", "Choices preempted for want of pages.", status.preemptions),
            ("steps", "Decode steps.", status.totals.steps),
            ("guessing_steps", "Those of them that verified draft tokens.", status.totals.guessing_steps),
            ("decode_seconds", "The time of all the steps.", status.totals.decode_seconds),
            ("prefill_tokens", "Prompt tokens that were prefilled.", status.totals.prefill_tokens),
            (
                "prefill_seconds",
                "The time of the batches that only prefilled.",
                status.totals.prefill_seconds,
            ),
        ]
        for family, listed in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, meaning, value in listed:
                yield family(f"jax_mpk_{name}", meaning, value)
