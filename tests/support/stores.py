"""Real shared stores, on loopback. Those with servers need `make test-stores` to set them up."""

import contextlib
import http.client
import importlib.util
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sysconfig
from pathlib import Path

from support.daemon import eventually, run
from support.engine import prompt
from support.splits import Model

PASSWORD = "sw0rd/fish"
_VALKEY = Path(__file__).parents[2] / "build/valkey/bin"
_WEED = Path(__file__).parents[2] / "build/seaweedfs/bin/weed"
_SCRIPTS = Path(sysconfig.get_path("scripts"))


# Below the range that the kernel hands out, and apart for each of pytest's workers, so that nothing
# else takes a port between its choice and its use.
_FIRST_PORT = 12000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 5)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 2000), 2000))


def free_port():
    for port in itertools.islice(_PORTS, 2000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Servers:
    """A store's processes. It comes back empty from `kill` and `start`, at the same URL."""

    def __init__(self, directory, size=256 << 20):
        self.directory, self.size = Path(directory), size
        self.ports = [free_port() for _ in range(8)]
        self.processes = []

    def launch(self, port, *command, **options):
        with (self.directory / "servers.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                cwd=self.directory,
                start_new_session=True,
                **options,
            )
        self.processes.append(process)
        eventually(lambda: process.poll() is not None or listens(port), 60)
        assert process.poll() is None, (self.directory / "servers.log").read_text()

    def kill(self):
        self._signal(signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()
        eventually(lambda: not any(map(listens, self.ports)))

    @contextlib.contextmanager
    def stopped(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        for process in self.processes:  # Some are launchers, with the server as their child.
            os.killpg(process.pid, number)


class Directory(Servers):
    @property
    def url(self):
        return f"file://{self.directory}/shared?size={self.size}"

    def start(self):
        (self.directory / "shared").mkdir()
        return self

    def kill(self):
        if (self.directory / "shared").exists():
            (self.directory / "shared").rename(self.directory / f"unmounted-{free_port()}")

    def files(self):
        return [path for path in (self.directory / "shared").rglob("*") if path.is_file()]


class Valkey(Servers):
    program = _VALKEY / "valkey-server"

    @property
    def url(self):
        return f"valkey://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.ports[0]}"

    def start(self):
        self.start_node(self.ports[0])
        return self

    def start_node(self, port, *flags):
        self.launch(
            port,
            *(self.program, "--bind", "127.0.0.1", "--port", port, "--save", ""),
            *("--requirepass", PASSWORD, "--maxmemory", self.size),
            *("--maxmemory-policy", "allkeys-lru", *flags),
        )

    def cli(self, *arguments, node=0):
        command = [_VALKEY / "valkey-cli", "-a", PASSWORD, "-p", self.ports[node], *arguments]
        return run(command).stdout


class Redis(Valkey):
    program = "redis-server"

    @property
    def url(self):
        return f"redis+unix://:{PASSWORD.replace('/', '%2F')}@{self.directory}/redis.sock"

    def start(self):
        self.start_node(self.ports[0], "--unixsocket", self.directory / "redis.sock")
        return self


class ValkeyCluster(Valkey):
    def start(self):
        for port, bus in zip(self.ports[:3], self.ports[3:6], strict=True):
            (self.directory / f"{port}.conf").unlink(missing_ok=True)
            flags = "--cluster-port", bus, "--cluster-config-file", f"{port}.conf"
            self.start_node(port, "--cluster-enabled", "yes", *flags)
        nodes = (f"127.0.0.1:{port}" for port in self.ports[:3])
        self.cli("--cluster", "create", *nodes, "--cluster-yes")
        for node in range(3):
            eventually(lambda node=node: "state:ok" in self.cli("cluster", "info", node=node), 30)
        return self


class Mooncake(Servers):
    @property
    def url(self):
        return f"mooncake://127.0.0.1:{self.ports[0]}"

    def start(self):
        master, segment, metrics = self.ports[:3]
        self.launch(
            master,
            *(_SCRIPTS / "mooncake_master", "--rpc_address=127.0.0.1", f"--rpc_port={master}"),
            *("--metrics_host=127.0.0.1", f"--metrics_port={metrics}"),
            "--enable_metric_reporting=false",
        )
        self.launch(
            segment,
            *(_SCRIPTS / "mooncake_client", "--host=127.0.0.1", f"--port={segment}"),
            *(f"--master_server_address=127.0.0.1:{master}", "--metadata_server=P2PHANDSHAKE"),
            f"--global_segment_size={self.size >> 20}MB",
        )
        return self


class Yuanrong(Servers):
    @property
    def url(self):
        return f"yuanrong://127.0.0.1:{self.ports[0]}"

    def start(self):
        package = Path(*importlib.util.find_spec("yr").submodule_search_locations, "datasystem")
        ready = self.directory / f"ready-{free_port()}"
        self.launch(
            self.ports[0],
            *(package / "datasystem_worker", f"--worker_address=127.0.0.1:{self.ports[0]}"),
            *("--start_metastore_service=true", f"--metastore_address=127.0.0.1:{self.ports[1]}"),
            *(f"--shared_memory_size_mb={self.size >> 20}", f"--ready_check_path={ready}"),
            f"--rocksdb_store_dir={ready}.db",
            env={**os.environ, "LD_LIBRARY_PATH": str(package / "lib")},
        )
        eventually(ready.exists, 60)
        return self


class S3(Servers):
    """SeaweedFS. Its URL has the credentials, so that no client looks for any elsewhere."""

    @property
    def url(self):
        user = f"tester:{PASSWORD.replace('/', '%2F')}"
        return f"s3://{user}@bucket/kv?endpoint=http://127.0.0.1:{self.ports[0]}"

    def start(self):
        from obstore.store import S3Store

        (data := self.directory / f"weed-{free_port()}").mkdir()
        keys = {"accessKey": "tester", "secretKey": PASSWORD}
        user = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
        (data / "users.json").write_text(json.dumps({"identities": [user]}))
        parts = [f"{part}.port{kind}" for part in _WEED_PARTS for kind in ("", ".grpc")]
        self.launch(
            self.ports[0],
            *(_WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={data}"),
            *(f"-{part}={port}" for part, port in zip(parts, self.ports, strict=True)),
            *("-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.config={data}/users.json"),
            *(f"-filer.localSocket={data}/filer", f"-s3.localSocket={data}/s3"),
            *("-volume.max=32", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"),
            "-master.peers=none",
        )
        filer = http.client.HTTPConnection("127.0.0.1", self.ports[6])
        with contextlib.closing(filer):
            filer.request("POST", "/buckets/bucket/")
            assert filer.getresponse().status == 201
        self.bucket = S3Store(
            "bucket",
            endpoint=f"http://127.0.0.1:{self.ports[0]}",
            access_key_id="tester",
            secret_access_key=PASSWORD,
            client_options={"allow_http": True},
        )
        for _ in range(2):  # The second waits for its volumes, which take a new master 15 s.
            self.bucket.put("ready", bytes(1 << 20))
        return self

    def kill(self):
        super().kill()
        for part, port in zip(_WEED_PARTS, self.ports[1::2], strict=True):
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


_WEED_PARTS = "s3", "master", "volume", "filer"
KINDS = Directory, Valkey, ValkeyCluster, Redis, Mooncake, Yuanrong, S3


def state_of(daemon, number=0):
    return daemon.stats()["stores"][number]["state"]


def await_serving(daemon):
    eventually(lambda: all(each["state"] == "serving" for each in daemon.stats()["stores"]), 90)
    return daemon


def fetch_and_load(engine, keys):
    assert engine.kv.fetch(keys)
    return engine.load(keys)


def check_splits_share(start_daemon, start_split, url):
    """Three hosts each add to one prompt in a split of their own, and then have all of it."""
    model, keys, hosts = Model(windows=(None, 2)), prompt(1, 15), []
    for number, size in enumerate([(2, 1), (4, 2), (1, 1)]):
        daemon = await_serving(start_daemon("--store", url, "--store-wait", 30))
        hosts.append((daemon, engine := start_split(daemon, *size, model)))
        known = keys[: 5 * number]
        assert fetch_and_load(engine, known) == len(known)
        assert engine.store(keys[len(known) : len(known) + 5]) == 5
        daemon.flush()
    for daemon, engine in hosts[:2]:
        eventually(lambda engine=engine: fetch_and_load(engine, keys) == 15)
        assert daemon.dram()["payload_bytes"] <= 15 * model.block_bytes
    return hosts
