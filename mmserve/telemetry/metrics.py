"""Prometheus metrics, in a registry for each engine."""

import time
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from mmserve.telemetry.trace import Trace

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
BUSY_WINDOW_SECONDS = 10


class BusyClock:
    """Time during which the device had work. The device thread writes; any thread may read."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._total = 0.0
        self._samples: deque[tuple[float, float]] = deque([(time.perf_counter(), 0.0)])

    def set(self, busy: bool) -> None:
        if busy and self._since is None:
            self._since = time.perf_counter()
        elif not busy and self._since is not None:
            since = self._since
            self._since = None
            self._total += time.perf_counter() - since

    def seconds(self) -> float:
        total = self._total
        since = self._since
        return total if since is None else total + time.perf_counter() - since

    def sample(self) -> None:
        now = time.perf_counter()
        self._samples.append((now, self.seconds()))
        while now - self._samples[0][0] > BUSY_WINDOW_SECONDS:
            self._samples.popleft()

    def recent_ratio(self) -> float:
        start, seconds = self._samples[0]
        return min(1.0, max(0.0, (self.seconds() - seconds) / (time.perf_counter() - start)))


class Metrics:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests ended, by how", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens accepted")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated")
        self.decode_tokens = self._counter(
            "decode_tokens", "Tokens from decode steps, by how those ran", "mode"
        )
        self.captures = self._gauge("graph_captures", "Graphs captured so far; constant once ready")
        self.reserved = self._gauge("device_reserved_bytes", "Memory that the accelerator's allocator holds")
        self.preemptions = self._counter("preemptions", "Requests set back because the KV cache was full")
        self.preparing = self._gauge("requests_preparing", "Requests in or waiting for the thread pool")
        self.waiting = self._gauge("requests_waiting", "Requests waiting for a row or for KV blocks")
        self.running = self._gauge("requests_running", "Requests being encoded, prefilled or decoded")
        self.kv_usage = self._gauge("kv_cache_usage_ratio", "Share of KV blocks in use")
        self.stage = self._histogram("stage_seconds", "Time of one unit of work", "stage")
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.token_gap = self._histogram(
            "time_between_tokens_seconds", "Between deliveries of a request's tokens"
        )
        self.loop_lag = self._histogram("event_loop_lag_seconds", "How late a timer on the event loop fires")
        self.busy = BusyClock()
        self._gauge("device_busy_seconds", "Time during which the device had work").set_function(
            self.busy.seconds
        )
        self._gauge(
            "device_busy_ratio", f"The same, as a share of the last {BUSY_WINDOW_SECONDS} s"
        ).set_function(self.busy.recent_ratio)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="mmserve", registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace="mmserve", registry=self.registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, namespace="mmserve", registry=self.registry, buckets=SECONDS)
