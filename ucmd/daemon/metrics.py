"""Serves the daemon's statistics to Prometheus. monitoring/ has a dashboard and rules for them."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ucmd.backends.memory.arena_plan import StartError
from ucmd.daemon.latency import BUCKET_SECONDS
from ucmd.ipc.text import printable

_MAX_MODELS = 32  # Clients choose these names, so they are bounded.
_MAX_LABEL_CHARACTERS = 100
_MAX_COUNTED = 4096  # Namespaces.
_OTHER_MODELS = "(other)"
_LABEL_KEPT_SECONDS = 3600  # After its model has dropped out, so that labels turn over slowly.

_TRAFFIC = {
    "lookups": "Lookups.",
    "handoffs": "Requests that a decoder took over from a prefill engine.",
    "engine_blocks": "Blocks of prompts that engines had in their own caches.",
    "requested_blocks": "Blocks that lookups asked for.",
    "hit_blocks": "Blocks that lookups found.",
    "saved_tokens": "Prompt tokens that were loaded, and so not computed.",
    "loaded_bytes": "Bytes that engines loaded.",
    "stored_bytes": "Bytes that engines stored.",
    "declined_stores": "Stores that were cut short.",
}
_MODEL_COUNTERS = ("requested_blocks", "hit_blocks", "saved_tokens")
_TIER_GAUGES = {"capacity_bytes": "A tier's size.", "used_bytes": "What is in use of a tier."}
_TIER_COUNTERS = {"loaded_blocks": "Blocks read from a tier.", "evicted_blocks": "Blocks it lost."}
_BACKEND_COUNTERS = {
    "read_bytes": "Bytes read from a drive or a shared store.",
    "written_bytes": "Bytes written to one.",
    "damaged_entries": "Its records that failed their check.",
}

Stats = dict[str, Any]


def serve_metrics(host: str, port: int, stats: Callable[[], Stats]) -> None:
    registry = CollectorRegistry()
    registry.register(_Metrics(stats))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "that is no host's name")
        raise StartError(f"cannot serve metrics on {host}:{port}: {reason}") from None


class _Metrics(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        self._last_seen: dict[str, float] = {}
        self._counted: dict[int, Stats] = {}  # What each namespace had at the last scrape.
        self._totals: dict[str, Counter[str]] = {}  # By label.
        self._labelling = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        traffic = stats["traffic"]
        for name, text in _TRAFFIC.items():
            yield CounterMetricFamily(f"ucmd_{name}", text, traffic[name])
        missed = traffic["missed_blocks"]
        yield _family(CounterMetricFamily, "missed_blocks", "Why blocks missed.", "cause", missed)
        yield GaugeMetricFamily("ucmd_clients", "Attached processes.", len(stats["clients"]))
        dram = stats["dram"]
        yield GaugeMetricFamily("ucmd_held_bytes", "In use by clients' copies.", dram["held_bytes"])
        yield GaugeMetricFamily("ucmd_locked", "1 if the arena cannot swap.", dram["locked"])
        version = {stats["daemon"]["version"]: 1}
        yield _family(GaugeMetricFamily, "build_info", "The daemon's version.", "version", version)
        yield from _reserved(stats)
        yield from _tiers(stats)
        yield from _backends(stats)
        yield from self._per_model(stats["namespaces"], stats["unlisted_namespaces"])
        yield _latencies(stats["latency"])

    def _per_model(self, namespaces: list[Stats], unlisted: Stats) -> Iterator[Metric]:
        dram, ssd = Counter[str](), Counter[str]()
        labelled = self._labelled(namespaces)
        for label, space in [*labelled, *[(_OTHER_MODELS, unlisted)] * bool(unlisted["count"])]:
            dram[label] += space["payload_bytes"]
            ssd[label] += space["ssd_payload_bytes"]
        yield _family(GaugeMetricFamily, "model_dram_bytes", "A model's DRAM.", "model", dram)
        yield _family(GaugeMetricFamily, "model_ssd_bytes", "A model's SSD.", "model", ssd)
        totals = self._model_totals(labelled)
        for name in _MODEL_COUNTERS:
            values = {label: counts[name] for label, counts in totals.items()}
            yield _family(CounterMetricFamily, f"model_{name}", _TRAFFIC[name], "model", values)

    def _model_totals(self, labelled: list[tuple[str, Stats]]) -> dict[str, Counter[str]]:
        """Namespaces end, and move between labels, but a counter must never fall."""
        with self._labelling:
            for label, space in labelled:
                before = self._counted.pop(space["serial"], {})
                totals = self._totals.setdefault(label, Counter())
                now = {
                    n: max(space[n], before.get(n, 0)) for n in _MODEL_COUNTERS
                }  # Scrapes overlap.
                totals.update({n: count - before.get(n, 0) for n, count in now.items()})
                self._counted[space["serial"]] = now
            self._counted = dict(list(self._counted.items())[-_MAX_COUNTED:])
            kept = {*self._last_seen, _OTHER_MODELS}
            self._totals = {name: each for name, each in self._totals.items() if name in kept}
            return {label: counts.copy() for label, counts in self._totals.items()}

    def _labelled(self, namespaces: list[Stats]) -> list[tuple[str, Stats]]:
        """Labels go to the models in use, and then to the largest."""
        now = time.monotonic()
        spaces = sorted(
            namespaces,
            key=lambda s: (not s["clients"], -s["payload_bytes"] - s["ssd_payload_bytes"]),
        )
        # Each private namespace has a model of its own, which would use the labels up.
        names = [space["name"].partition("@private:")[0] for space in spaces]
        labels = [printable(name)[:_MAX_LABEL_CHARACTERS] for name in names]
        foremost = list(dict.fromkeys(labels))[:_MAX_MODELS]
        with self._labelling:
            kept = {
                label: seen
                for label, seen in self._last_seen.items()
                if label in foremost or now - seen < _LABEL_KEPT_SECONDS
            }
            for label in foremost:
                if label in kept or len(kept) < _MAX_MODELS:
                    kept[label] = now
            self._last_seen = kept
        labels = [label if label in kept else _OTHER_MODELS for label in labels]
        return list(zip(labels, spaces, strict=True))


def _reserved(stats: Stats) -> Iterator[Metric]:
    pins, capacity = stats["pins"], stats["dram"]["capacity_bytes"]
    yield GaugeMetricFamily("ucmd_pins", "Pinned prefixes.", pins["count"])
    yield GaugeMetricFamily("ucmd_pinned_bytes", "The DRAM that they keep.", pins["bytes"])
    yield GaugeMetricFamily("ucmd_pin_limit_bytes", "The most they may keep.", pins["limit_bytes"])
    limits = {printable(name): int(share * capacity) for name, share in stats["quotas"].items()}
    used = {printable(name): size for name, size in stats["quota_bytes"].items()}
    yield _family(GaugeMetricFamily, "quota_limit_bytes", "A quota's DRAM.", "quota", limits)
    yield _family(GaugeMetricFamily, "quota_used_bytes", "What its models have.", "quota", used)


def _tiers(stats: Stats) -> Iterator[Metric]:
    tiers = {f"hbm{pool['gpu']}": pool for pool in stats["hbm"] if pool["state"] == "serving"}
    tiers["dram"] = stats["dram"]
    if stats["ssd"]["drives"]:
        tiers["ssd"] = stats["ssd"]
    for kind, names in ((GaugeMetricFamily, _TIER_GAUGES), (CounterMetricFamily, _TIER_COUNTERS)):
        for name, text in names.items():
            values = {label: tier[name] for label, tier in tiers.items()}
            yield _family(kind, f"tier_{name}", text, "tier", values)


def _backends(stats: Stats) -> Iterator[Metric]:
    backends = {printable(drive["directory"]): drive for drive in stats["ssd"]["drives"]}
    backends |= {printable(store["url"]): store for store in stats["stores"]}
    for name, text in _BACKEND_COUNTERS.items():
        values = {label: backend[name] for label, backend in backends.items()}
        yield _family(CounterMetricFamily, f"backend_{name}", text, "backend", values)
    backends |= {f"hbm{pool['gpu']}": pool for pool in stats["hbm"]}
    up = {
        label: backend["state"] in ("serving", "over budget") for label, backend in backends.items()
    }
    yield _family(GaugeMetricFamily, "backend_up", "1 if it is in service.", "backend", up)


def _latencies(latency: Stats) -> Metric:
    family = HistogramMetricFamily(
        "ucmd_latency_seconds", "A lookup, or one batch of a transfer.", labels=["operation"]
    )
    bounds = [*map(str, BUCKET_SECONDS[:-1]), "+Inf"]
    for operation, times in latency.items():
        counts = itertools.accumulate(times["buckets"])
        family.add_metric([operation], list(zip(bounds, counts, strict=True)), times["seconds"])
    return family


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Stats,
) -> Metric:
    family = kind(f"ucmd_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
