"""Reads Prometheus metrics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics", timeout=10
    ) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]
