"""A real Prometheus scrapes a daemon. Run it with `make test-monitoring`."""

import json
import math
import re
import urllib.parse
import urllib.request
from pathlib import Path

from support.daemon import eventually, run
from support.engine import prompt
from support.stores import Directory, Servers, free_port

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "build/prometheus/usr/bin"
RULES = ROOT / "monitoring/alerts.yml"


def api(port, path, **fields):
    url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(fields)}"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=10
    ) as reply:
        return json.load(reply)["data"]


def test_promtool_accepts_the_rules():
    finished = run([PROGRAMS / "promtool", "check", "rules", RULES])
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_every_query_of_the_dashboard_and_the_rules_has_data(
    start_daemon, start_engine, directory, drive, cleanups
):
    metrics, store = free_port(), Directory(directory).start()
    flags = f"--metrics=127.0.0.1:{metrics}", f"--ssd={drive}:16M", f"--store={store.url}"
    engine = start_engine(start_daemon(*flags).socket, timeout=10)
    job = {"job_name": "ucmd", "static_configs": [{"targets": [f"127.0.0.1:{metrics}"]}]}
    settings = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [job],
    }
    (directory / "prometheus.yml").write_text(json.dumps(settings))
    server = Servers(directory)
    cleanups.callback(server.kill)
    port = server.ports[0]
    server.launch(
        port,
        *(PROGRAMS / "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"),
        f"--web.listen-address=127.0.0.1:{port}",
    )

    def has_data(query):
        engine.store(prompt(1, 8))
        engine.load(prompt(1, engine.kv.lookup(prompt(1, 9))))
        try:
            results = api(port, "query", query=query)["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, query  # noqa: PT017  It is still starting.
            return False
        return any(math.isfinite(float(each["value"][1])) for each in results)

    dashboard = json.loads((ROOT / "monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 10
    for query in queries:
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        eventually(lambda query=query: has_data(query), 60)

    def rules():
        (group,) = api(port, "rules")["groups"]
        return group["rules"]

    assert len(rules()) == RULES.read_text().count("- alert:")
    # One slow scrape makes the daemon seem down until the next.
    eventually(
        lambda: {(rule["health"], rule["state"]) for rule in rules()} == {("ok", "inactive")}
    )
    for rule in rules():
        # A healthy daemon fires nothing, so each rule is tried with its comparisons made lenient.
        query = re.sub(r"(==|>) [0-9.]+", ">= 0", rule["query"])
        eventually(lambda query=query: has_data(query))
