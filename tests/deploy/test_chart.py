"""The Helm chart: rendered, checked against Kubernetes' schemas, and run in namespaces."""

import json
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from deploy.node import Node

from support import manual
from support.daemon import eventually, run
from support.engine import prompt
from support.host import as_root
from ucmd.backends.memory.arena_plan import StartError
from ucmd.daemon.config import load_config
from ucmd.ipc.wire import control

ROOT = Path(__file__).parents[2]
HELM, CHART = ROOT / "build/helm/bin/helm", ROOT / "deploy/chart"
VALUES = {
    "default": {},
    "documented": yaml.safe_load(*manual.snippets("docs/kubernetes.md", "yaml")),
    "large": {
        "dram": "512Gi",
        "ssd": [{"path": "/mnt/a/ucmd", "size": "2Ti"}, {"path": "/mnt/b/ucmd/", "size": "900G"}],
        "stores": ["valkey://:${PASSWORD}@valkey:6379"],
        "secretName": "stores",
        "settings": {"max_age": "30d", "quota": ["a:25%"], "hold_seconds": 7, "lock": False},
        "nodeSelector": {"gpu": "true"},
        "user": 1000000,
        "maxUnavailable": "10%",
    },
    "monitored": {
        "metrics": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": 1}},
        "warmRollout": False,
        "memoryLimit": "64Gi",
        "image": {"tag": 7, "pullSecrets": [{"name": "registry"}]},
    },
}


def helm(*command, values):
    return run([HELM, *command, CHART, "--values", "-"], input=json.dumps(values))


def render(**values):
    done = helm("template", "ucmd", values=values)
    assert done.returncode == 0, done.stderr
    found = filter(None, yaml.safe_load_all(done.stdout))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in found}


def pod_of(resources):
    return resources["DaemonSet/ucmd"]["spec"]["template"]


def check_schema(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("name", VALUES)
def test_it_lints_fits_the_schemas_and_has_settings_that_ucmd_reads(name, tmp_path, monkeypatch):
    linted = helm("lint", "--strict", values=VALUES[name])
    assert linted.returncode == 0, linted.stdout
    resources = render(**VALUES[name])
    for resource in resources.values():
        if not resource["apiVersion"].startswith("monitoring.coreos.com"):
            check_schema(resource)
    for variable in ("PASSWORD", "VALKEY_PASSWORD"):
        monkeypatch.setenv(variable, "secret")
    (tmp_path / "settings").write_text(resources["ConfigMap/ucmd"]["data"]["ucmd.toml"])
    config = load_config(tmp_path / "settings", {})
    assert (config.socket_mode, config.socket_group) == ("660", 2000)
    limit = pod_of(resources)["spec"]["containers"][0]["resources"]["limits"]["memory"]
    assert int(limit.removesuffix("Mi")) << 20 > 1.05 * config.dram


def test_the_alerts_and_the_dashboard_are_the_projects_own():
    resources = render(**VALUES["monitored"])
    alerts = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())
    assert resources["PrometheusRule/ucmd"]["spec"] == alerts
    dashboard = resources["ConfigMap/ucmd-dashboard"]["data"]["ucmd.json"]
    assert dashboard == (ROOT / "monitoring/dashboard.json").read_text()
    monitor, pod = resources["PodMonitor/ucmd"]["spec"], pod_of(resources)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (port,) = pod["spec"]["containers"][0]["ports"]
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]


def test_only_what_a_reload_cannot_apply_rolls_the_pods():
    pod = pod_of(render(memoryLimit="64Gi"))
    assert pod == pod_of(render(memoryLimit="64Gi", dram="32Gi", settings={"max_age": "1d"}))
    assert pod != pod_of(render(memoryLimit="64Gi", settings={"page_size": "64K"}))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dram": 64}, "dram"),
        ({"drma": "8Gi"}, "drma"),
        ({"memoryLimit": "8Gi"}, "memoryLimit 8Gi is less than the 9216Mi"),
        ({"settings": {"dram": "1G"}}, "settings.dram is set by the chart"),
        ({"ssd": [{"path": "/mnt", "size": "1Ti"}]}, "path"),
    ],
)
def test_a_bad_value_is_named(values, message):
    done = helm("template", "ucmd", values=values)
    assert done.returncode == 1
    assert message in done.stderr


@pytest.fixture
def node(directory):
    with Node(directory) as node:
        yield node


def deploy(node, **values):
    resources = render(**values)
    node.apply(resources["ConfigMap/ucmd"])
    containers = node.start(pod_of(resources)["spec"])
    eventually(lambda: containers["ucmd"].passes("startupProbe"), 60)
    return containers


@as_root
def test_a_rollout_keeps_its_hits_and_a_changed_config_map_is_reloaded(node, start_engine):
    path, keys = node.path("/run/ucmd/ucmd.sock"), prompt(1, 20)
    values = {"dram": "32Mi", "memoryLimit": "2Gi"}
    containers = deploy(node, **values)
    daemon = containers["ucmd"]
    assert daemon.first_process().uids().effective == 10001
    assert daemon.passes("readinessProbe")
    assert daemon.passes("livenessProbe")
    engine = start_engine(path, required=True)
    assert engine.store(keys) == 20

    node.apply(render(**values | {"dram": "64Mi"})["ConfigMap/ucmd"])
    eventually(lambda: control.ask(path, "stats")["dram"]["capacity_bytes"] == 64 << 20, 60)

    for changes in ({"ssd": [{"path": "/mnt/nvme/ucmd", "size": "64Mi"}]}, {"warmRollout": False}):
        for container in containers.values():
            container.stop()
        containers = deploy(node, **values, **changes)
        eventually(lambda: engine.load(keys) == 20)
    for container in containers.values():
        container.stop()
    assert not list(node.path("/dev/shm").glob("*arena*"))


@as_root
def test_a_stores_password_comes_from_the_secret(node):
    node.secrets["stores"] = {"PASSWORD": "p@ss/word"}
    values = {"stores": ["valkey://:${PASSWORD}@127.0.0.1:1"], "secretName": "stores"}
    daemon = deploy(node, dram="32Mi", **values)["ucmd"]
    shown = daemon.execute(["ucmctl", "stats", "--json"]).stdout
    assert "127.0.0.1:1" in shown
    assert "ss/word" not in shown + daemon.log()


@as_root
@pytest.mark.parametrize("joins", [True, False])
def test_the_example_engines_pod_reaches_the_socket_by_its_group_alone(node, joins):
    example = list(yaml.safe_load_all((ROOT / "deploy/vllm.yaml").read_text()))
    for resource in example:
        check_schema(resource)
    deploy(node, dram="32Mi")
    pod = example[0]["spec"]["template"]["spec"]
    groups = pod["securityContext"] if joins else {}
    pod["securityContext"] = {"runAsUser": 1234, "runAsGroup": 1234, **groups}
    attach = "import ucmd; assert ucmd.Client(required=True).connected"
    pod["containers"][0]["command"] = [sys.executable, "-c", attach]
    engine = node.start(pod)["vllm"]
    assert (engine.process.wait(60) == 0) == joins, engine.log()
    assert joins or "join the group 2000" in engine.log()


def test_a_variable_in_a_stores_url_is_quoted_and_must_be_set(monkeypatch):
    flags = {"store": ["valkey://:${PASSWORD}@host"]}
    with pytest.raises(StartError, match="that is not set"):
        load_config(None, flags)
    monkeypatch.setenv("PASSWORD", "p@ss/word\n")  # As `echo` leaves it in a Secret.
    written = load_config(None, {"store": ["valkey://:p%40ss%2Fword@host"]})
    assert load_config(None, flags).store == written.store
