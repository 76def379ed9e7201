"""Prometheus metrics, and the log of requests. Names that llama-server has are kept."""

import logging
import time
from collections.abc import Iterator

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pintpot.runtime.switcher import Switcher
from pintpot.server.route_helpers import Routes

log = logging.getLogger(__name__)

_TIER_FIELDS = {
    "pages": "KV pages held",
    "snapshots": "Recurrent snapshots held",
    "used_bytes": "Bytes held",
    "limit_bytes": "The most bytes that may be held",
}
_DRAFT_COUNTS = {
    "pintpot_draft_steps": ("rounds", "Steps that checked a request's drafts"),
    "pintpot_draft_tokens": ("drafted", "Tokens drafted"),
    "pintpot_draft_accepted_tokens": ("accepted", "Drafted tokens that were accepted"),
}


class _EngineCollector(Collector):
    def __init__(self, models: Switcher) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        stats = self._models.stats()
        with self._models.peek() as runtime:
            launches = (runtime and runtime.kernel_launches) or 0
        totals = stats.totals
        read, generated = totals.prompt_tokens - totals.cached_tokens, totals.generated_tokens
        reading, generating = totals.prompt_seconds, totals.generation_seconds
        for name, value, meaning in (
            ("llamacpp:prompt_tokens", read, "Prompt tokens read, not counting those reused"),
            ("llamacpp:prompt_seconds", reading, "Time that requests spent reading prompts"),
            ("llamacpp:tokens_predicted", generated, "Tokens generated"),
            ("llamacpp:tokens_predicted_seconds", generating, "Time that they spent generating"),
            ("llamacpp:n_decode", totals.steps, "Steps of the model"),
            ("pintpot_cached_tokens", totals.cached_tokens, "Prompt tokens reused"),
            ("pintpot_requests", totals.requests, "Requests that have ended, one for each choice"),
            ("pintpot_preemptions", totals.preemptions, "Requests paused for lack of pages"),
            ("pintpot_context_shifts", totals.context_shifts, "Context shifts"),
            ("pintpot_kernel_launches", launches, "GPU kernels launched"),
        ):
            yield CounterMetricFamily(name, meaning, value)
        for name, (count, meaning) in _DRAFT_COUNTS.items():
            counter = CounterMetricFamily(name, meaning, labels=["source"])
            for source, drafts in totals.drafts.items():
                counter.add_metric([source], getattr(drafts, count))
            yield counter
        in_use = _ratio(stats.active_pages, stats.total_pages)
        for name, value, meaning in (
            ("llamacpp:prompt_tokens_seconds", _ratio(read, reading), "Mean prompt tokens/s"),
            ("llamacpp:predicted_tokens_seconds", _ratio(generated, generating), "Mean tokens/s"),
            ("llamacpp:requests_processing", stats.running, "Requests running"),
            ("llamacpp:requests_deferred", stats.waiting, "Requests in the queue"),
            ("llamacpp:kv_cache_usage_ratio", in_use, "Share of pages that running requests hold"),
            ("pintpot_active_pages", stats.active_pages, "KV pages that running requests hold"),
            ("pintpot_pool_pages", stats.total_pages, "KV pages in the pool"),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        for name, meaning in _TIER_FIELDS.items():
            family = GaugeMetricFamily(f"pintpot_cache_{name}", meaning, labels=["tier"])
            for tier in ("device", "ram", "disk"):
                family.add_metric([tier], getattr(getattr(stats, tier), name))
            yield family


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class MetricsMiddleware:
    """Counts and logs each HTTP request when it ends."""

    def __init__(self, app: ASGIApp, responses: Counter) -> None:
        self._app = app
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = 500, time.monotonic()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            # The route's pattern, since paths that clients make up would be labels without end.
            self._responses.labels(getattr(scope.get("route"), "path", "other"), status).inc()
            seconds = time.monotonic() - start
            log.debug("%s %.200r: %d in %.2f s", scope["method"], scope["path"], status, seconds)


def add_routes(routes: Routes) -> Counter:
    """Gives the counter that a `MetricsMiddleware` keeps."""
    registry = CollectorRegistry()
    registry.register(_EngineCollector(routes.state.models))
    ProcessCollector(registry=registry)

    @routes.router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    return Counter("pintpot_http_responses", "Responses", ["route", "status"], registry=registry)
