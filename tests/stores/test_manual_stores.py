"""The manual's commands for shared stores work, against real servers."""

import json
import re

import pytest

from support import manual, stores
from support.daemon import eventually
from support.engine import prompt
from support.terminal import Terminal
from ucmd.ipc.wire import control


def commands(start, *pages):
    lines = (line for page in pages for script in manual.scripts(page) for line in script)
    return list(dict.fromkeys(line for line in lines if re.match(start, line)))


def check_that_two_hosts_share(terminal, start_engine, command, seed):
    def start_host():
        terminal.type(f"{command} --store-wait 30")
        eventually(lambda: control.ask(terminal.socket, "stats")["stores"][0]["state"] == "serving")
        return start_engine(terminal.socket, timeout=10)

    start_host().store(keys := prompt(seed, 8))
    terminal.type("ucmctl flush")
    assert stores.fetch_and_load(start_host(), keys) == 8


@pytest.mark.parametrize("store", [stores.Valkey], indirect=True)
def test_valkey(store, directory, start_engine):
    (command,) = commands("ucmd .*valkey", "docs/stores.md", manual.RELEASED)
    with Terminal(directory, **{"valkey://cache.internal:6379": store.url}) as terminal:
        check_that_two_hosts_share(terminal, start_engine, command, 0)


@pytest.mark.parametrize("store", [stores.S3], indirect=True)
def test_s3(store, directory, start_engine):
    endpoint = f"http://127.0.0.1:{store.ports[0]}"
    places = {"my-bucket": "bucket", "http://minio.internal:9000": endpoint}
    with Terminal(directory, **places) as terminal:
        (export,) = commands("export", "docs/stores.md")
        credentials = zip(re.findall(r"AWS_\w+", export), ("tester", stores.PASSWORD), strict=True)
        terminal.env |= dict(credentials, AWS_ENDPOINT_URL=endpoint, AWS_ALLOW_HTTP="true")
        for seed, command in enumerate(commands("ucmd .*s3:", "docs/stores.md")):
            check_that_two_hosts_share(terminal, start_engine, command, seed)

        terminal.env["AWS_DEFAULT_REGION"] = "us-east-1"
        terminal.type(*commands("aws", "docs/stores.md"))
        rules = terminal.type("aws s3api get-bucket-lifecycle-configuration --bucket my-bucket")
        (rule,) = json.loads(rules)["Rules"]
        names = [each["path"] for each in store.bucket.list("kv").collect()]
        assert names
        assert all(name.startswith(rule["Filter"]["Prefix"]) for name in names)
