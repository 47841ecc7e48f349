"""Reads the histograms of csrc/common/histogram.h."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

BUCKET_SECONDS = [(1 << power) / 1e6 for power in range(25)]


def describe_latency(buckets: Sequence[int], seconds: float) -> dict[str, Any]:
    count = sum(buckets)
    percentiles = {
        f"p{percent}_seconds": _percentile(buckets, count * percent / 100) if count else None
        for percent in (50, 90, 99)
    }
    return {"count": count, "seconds": seconds, **percentiles, "buckets": buckets}


def _percentile(buckets: Sequence[int], rank: float) -> float:
    """Interpolated within its bucket, so it is right to a factor of two."""
    totals = list(itertools.accumulate(buckets))
    at = bisect.bisect_left(totals, rank)
    return BUCKET_SECONDS[at] * (1 - (totals[at] - rank) / buckets[at] / 2)
