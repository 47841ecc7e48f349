"""Injects seeded faults under load. Fails on a wrong byte, a hang or a leaked page."""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from support.config_file import ConfigFile
from support.daemon import Daemon, eventually
from support.engine import Engine, HybridEngine, prompt
from ucmd.ipc.client.keys import salt_digest
from ucmd.ipc.wire import control

_HANG_SECONDS = 60
_LIFE_SECONDS = 3600
_SLAB_BYTES = 48 << 20
_FAULTS_PER_AUDIT = 100
# What a run meets is up to chance and the machine's speed, so it goes on until it has met these.
AT_LEAST = collections.Counter(
    {
        "bytes checked": 100 << 20,
        "blocks read from SSD": 1,
        "entries read from the store": 1,
        "damaged entries caught": 1,
    }
)
_MOST_EXTRA_FAULTS = 100
# Two clients share a namespace. The third's blocks are no multiple of any page, and the last has
# shards and windows.
_BLOCK_BYTES = 64 << 10, 64 << 10, 200_004, None


def _load_and_store(socket, block_bytes, seed, requests, checked_bytes):
    """The engine checks each byte that it loads, and a wrong one ends this process."""
    faulthandler.enable()
    logging.getLogger("ucmd").setLevel(logging.ERROR)
    engine = Engine(socket, 48, block_bytes) if block_bytes else HybridEngine(socket, 48)
    choose = random.Random(seed)
    engine.patience_seconds = _LIFE_SECONDS  # Only the parent can tell a hang from a long stop.
    deadline = time.monotonic() + _LIFE_SECONDS
    while time.monotonic() < deadline and multiprocessing.parent_process().is_alive():
        keys = prompt(int(choose.triangular(0, 40, 0)), choose.randint(1, 48))
        if choose.random() < 0.3:
            engine.kv.fetch(keys)
        if choose.random() < 0.05:
            engine.kv.pin(keys, 0.5)
            engine.kv.prefetch(keys, wait=False)
        if choose.random() < 0.7:
            engine.kv.lookup(keys)
        checked_bytes.value += engine.load(keys) * (block_bytes or engine.block_bytes)
        engine.store(keys, durable=choose.random() < 0.2, salt=choose.choice("abc"))
        requests.value += 1


class _Client:
    def __init__(self, socket, block_bytes, choose):
        self._context = multiprocessing.get_context("spawn")
        self._arguments, self._choose = (socket, block_bytes), choose
        self.requests, self.checked_bytes = (self._context.RawValue("q") for _ in range(2))

    def start(self):
        arguments = *self._arguments, self._choose.random(), self.requests, self.checked_bytes
        self.process = self._context.Process(target=_load_and_store, args=arguments, daemon=True)
        self.process.start()
        self.stopped = False

    def set_stopped(self, stopped):
        os.kill(self.process.pid, signal.SIGSTOP if stopped else signal.SIGCONT)
        self.stopped = stopped

    def kill(self):
        self.process.kill()
        self.process.join()
        assert self.process.exitcode == -signal.SIGKILL, f"a client failed: {self.process}"

    def has_passed(self, requests):
        assert self.process.is_alive(), f"a client failed: {self.process}"
        return self.stopped or self.requests.value > requests


class Chaos:
    def __init__(self, directory, seed):
        self._choose = random.Random(seed)
        self._slabs = [directory / name / "ucmd.slab" for name in "ab"]
        for slab in self._slabs:
            slab.parent.mkdir()
        self._drives = [f"{slab.parent}:{_SLAB_BYTES}" for slab in self._slabs]
        (directory / "store").mkdir()
        self._records = directory / "store/ucmd-1"
        self._stores = [f"file://{directory}/store?size=160M"]
        self._usual = {"dram": "24M", "ssd": self._drives, "store": self._stores, "quota": None}
        self._file = ConfigFile(directory / "ucmd.toml", store_wait=0.3, **self._usual)
        self._daemon = Daemon(directory / "ucmd.sock", ["--config", self._file.path])
        self._stopped_worker = None
        self._clients = [_Client(self._daemon.socket, size, self._choose) for size in _BLOCK_BYTES]
        self._totals = collections.Counter()

    def run(self, faults):
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("fault_")]
        plan = (
            fault for _ in itertools.count() for fault in self._choose.sample(kinds, len(kinds))
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._daemon.clean_up)
            self._daemon.start()
            for first in range(0, faults, _FAULTS_PER_AUDIT):
                planned = itertools.islice(plan, min(_FAULTS_PER_AUDIT, faults - first))
                self._under_load(itertools.chain(planned, self._until_enough(plan)))
                seen = self._seen()  # The audit's reload may replace a backend, and its counts.
                self._audit()
                print(f"{min(first + _FAULTS_PER_AUDIT, faults)} faults survived", flush=True)
        return seen

    def _seen(self):
        checked = sum(client.checked_bytes.value for client in self._clients)
        return (
            self._totals + self._daemon_counts() + collections.Counter({"bytes checked": checked})
        )

    def _until_enough(self, plan):
        for _ in range(_MOST_EXTRA_FAULTS):
            if self._seen() >= AT_LEAST:
                return
            yield next(plan)

    def _under_load(self, faults):
        with contextlib.ExitStack() as stack:
            for client in self._clients:
                client.start()
                stack.callback(client.kill)
            for fault in faults:
                self._wait_for_progress()
                time.sleep(self._choose.uniform(0, 0.1))
                fault()
                self._totals[fault.__name__.removeprefix("fault_").replace("_", " ")] += 1
            self._wait_for_progress()

    def _wait_for_progress(self):
        marks = [(client, client.requests.value) for client in self._clients]
        eventually(lambda: all(each.has_passed(mark) for each, mark in marks), _HANG_SECONDS)
        assert self._daemon.process.poll() is None, self._daemon.log()

    def _audit(self):
        """With no client and no block left, every page must be free."""
        daemon = self._daemon
        self._continue_the_worker()
        self._file.reload(daemon, **self._usual)

        def all_serve():
            stats = daemon.stats()
            return {each["state"] for each in stats["ssd"]["drives"] + stats["stores"]} == {
                "serving"
            }

        # The arena, its table and three workers' locks.
        eventually(lambda: all_serve() and len(daemon.segments()) == 5, _HANG_SECONDS)
        control.ask(daemon.socket, "purge", _HANG_SECONDS)
        eventually(lambda: daemon.dram()["used_bytes"] == daemon.ssd()["used_bytes"] == 0, 20)
        eventually(lambda: daemon.dram()["allocated_bytes"] == 24 << 20)

    def _daemon_counts(self):
        """They begin again with each daemon, and with each backend that a reload adds."""
        stats = self._daemon.stats()
        backends = stats["ssd"]["drives"] + stats["stores"]
        counts = collections.Counter({"blocks read from SSD": stats["ssd"].get("loaded_blocks", 0)})
        counts["entries read from the store"] = sum(
            each["read_entries"] for each in stats["stores"]
        )
        counts["damaged entries caught"] = sum(each["damaged_entries"] for each in backends)
        return counts

    def _restart(self, number):
        self._totals += self._daemon_counts()
        assert self._daemon.end(number) in (0, -signal.SIGKILL), self._daemon.log()
        self._daemon.start()
        assert "discarding" not in self._daemon.log(), self._daemon.log()

    def fault_kill_a_client(self):
        client = self._choose.choice(self._clients)
        client.kill()
        client.start()

    def fault_stop_a_client(self):
        """It stays stopped through other faults, until the next one is."""
        victim = self._choose.choice(self._clients)
        for client in self._clients:
            client.set_stopped(client is victim)

    def fault_kill_the_daemon(self):
        self._restart(signal.SIGKILL)

    def fault_restart_the_daemon(self):
        self._restart(self._choose.choice([signal.SIGUSR1, signal.SIGTERM]))

    def _other_settings(self):
        choose = self._choose
        return {
            "dram": choose.choice(["8M", "16M", "24M", "64M", "160M"]),
            "ssd": choose.sample(self._drives, choose.choice([0, 1, 2, 2, 2])),
            "store": choose.choice([None, self._stores, self._stores]),
            "quota": choose.choice([None, ["hybrid:20%"], ["model:50%"]]),
        }

    def fault_reload(self):
        self._file.reload(self._daemon, **self._other_settings())

    def fault_kill_the_daemon_in_a_reload(self):
        self._totals += self._daemon_counts()
        self._file.change(**self._other_settings())
        with control.connect([self._daemon.socket], _HANG_SECONDS) as connection:
            with contextlib.suppress(OSError):
                connection.settimeout(self._choose.choice([0.002, 0.005, 0.02, 0.05]))
                control.call(connection, "reload")
            assert self._daemon.end(signal.SIGKILL) == -signal.SIGKILL, self._daemon.log()
        self._daemon.start()
        assert "discarding" not in self._daemon.log(), self._daemon.log()

    def fault_purge_a_salt(self):
        """The purge may give up on a client or a worker that is stopped, and may outlast this."""
        with contextlib.suppress(OSError):
            control.ask(self._daemon.socket, "purge", 0.3, namespaces=[], salts=[salt_digest("a")])

    def fault_stop_the_daemon(self):
        with self._daemon.stopped():
            time.sleep(self._choose.choice([0.01, 0.1, 0.1, 1.2]))

    def _signal_a_worker(self, number):
        for worker in self._choose.sample(workers := self._daemon.workers(), min(len(workers), 1)):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.send_signal(number)
                return worker

    def _continue_the_worker(self):
        if worker := self._stopped_worker:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()

    def fault_kill_a_worker(self):
        self._signal_a_worker(signal.SIGKILL)

    def fault_stop_a_worker(self):
        """Until its jobs are a little late, or through the faults that follow."""
        self._continue_the_worker()
        self._stopped_worker = self._signal_a_worker(signal.SIGSTOP)
        if self._choose.random() < 0.7:
            time.sleep(0.4)
            self._continue_the_worker()

    def fault_damage_the_store(self):
        records = list(self._records.glob("*/*"))
        for record in self._choose.sample(records, min(len(records), 40)):
            with contextlib.suppress(FileNotFoundError):
                if self._choose.random() < 0.5:
                    record.unlink()
                with record.open("r+b") as file:
                    file.seek(self._choose.randrange(1000))
                    file.write(b"damage")

    def fault_flip_a_slab(self):
        with self._choose.choice(self._slabs).open("r+b", buffering=0) as slab:
            for _ in range(100):
                offset, bit = self._choose.randrange(_SLAB_BYTES), 1 << self._choose.randrange(8)
                for byte in os.pread(slab.fileno(), 1, offset):
                    os.pwrite(slab.fileno(), bytes([byte ^ bit]), offset)

    def fault_truncate_a_slab(self):
        os.truncate(self._choose.choice(self._slabs), self._choose.randrange(_SLAB_BYTES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ucmd-chaos-") as directory:
        for what, count in sorted(Chaos(Path(directory), options.seed).run(options.faults).items()):
            print(f"{what}: {count:,}")
