"""The proxy's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ucmd.proxy.pool import Pool

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_OF_AN_ENGINE = (
    (GaugeMetricFamily, "up", "1 unless the engine is set aside."),
    (GaugeMetricFamily, "draining", "1 while a removed engine ends its requests."),
    (GaugeMetricFamily, "in_flight", "Requests that the engine is serving."),
    (CounterMetricFamily, "requests", "Requests sent to the engine."),
    (CounterMetricFamily, "failures", "Requests that the engine did not answer in full."),
)


class Metrics(Collector):
    def __init__(self, pools: Mapping[str, Pool], handoffs: Mapping[str, int]) -> None:
        """`pools` is by role."""
        self._pools, self._handoffs = pools, handoffs
        self._registry = registry = CollectorRegistry()
        self.replies = Counter(
            "ucmd_proxy_replies", "Replies to clients.", ["status"], registry=registry
        )
        self.first_byte = Histogram(
            "ucmd_proxy_first_byte_seconds",
            "From a request's arrival to the first byte of its reply's body.",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for kind, name, text in _OF_AN_ENGINE:
            family = kind(f"ucmd_proxy_engine_{name}", text, labels=["role", "engine"])
            for role, pool in self._pools.items():
                for engine in pool.members():
                    family.add_metric([role, engine.url], getattr(engine, name))
            yield family
        handoffs = CounterMetricFamily("ucmd_proxy_handoffs", "By outcome.", labels=["outcome"])
        for outcome, count in self._handoffs.items():
            handoffs.add_metric([outcome], count)
        yield handoffs
