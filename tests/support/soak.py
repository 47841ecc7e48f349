"""Clients come and go for a long time. Fails on growth, a held page or a wrong byte."""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from support.daemon import Daemon, eventually
from support.engine import Engine, prompt
from support.stores import Directory, await_serving

_BLOCK_BYTES = 16 << 10, 64 << 10, 200_004
_MOST_GROWTH = 1.05


def _live(socket, seed, seconds, checked_bytes):
    """The engine checks each byte that it loads. A third of them die with a transfer under way."""
    logging.getLogger("ucmd").setLevel(logging.ERROR)
    choose, deadline = random.Random(seed), time.monotonic() + seconds
    size = choose.choice(_BLOCK_BYTES)
    engine = Engine(socket, 32, size, f"model@{choose.randrange(3)}", timeout=10, copy_threads=1)
    while time.monotonic() < deadline:
        recurring = choose.random() < 0.7
        keys = prompt(choose.randrange(30 if recurring else 1 << 30), choose.randint(1, 32))
        engine.kv.fetch(keys)
        checked_bytes.value += engine.load(keys[: engine.kv.lookup(keys)]) * size
        engine.store(keys)
        time.sleep(choose.uniform(0, 2))
    if choose.random() < 1 / 3:
        engine.kv.load(keys, engine.ids(len(keys)))
        os.kill(os.getpid(), signal.SIGKILL)
    engine.client.close()


def _footprint(daemon):
    """Of the daemon and its helpers: (memory beside the arena, descriptors, threads)."""
    parent = psutil.Process(daemon.process.pid)
    family = [parent, *parent.children()]
    memory = sum((info := each.memory_info()).rss - info.shared for each in family)
    return memory, sum(each.num_fds() for each in family), parent.num_threads()


def _come_and_go(daemon, clients, seconds):
    """Returns the daemon's memory over time, and how many clients lived and bytes were checked."""
    context, choose = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["support.engine"])
    seats = [[None, context.RawValue("q")] for _ in range(clients)]
    memory, lives, deadline = [], 0, time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 or any(process for process, _ in seats):
        for seat in seats:
            if seat[0] and seat[0].exitcode is not None:
                assert seat[0].exitcode in (0, -signal.SIGKILL), "a client failed"
                seat[0] = None
            if seat[0] is None and left > 0:
                arguments = (
                    daemon.socket,
                    (lives := lives + 1),
                    min(choose.uniform(1, 60), left + 1),
                )
                seat[0] = context.Process(target=_live, args=(*arguments, seat[1]), daemon=True)
                seat[0].start()
        assert left > -120, "a client hangs"
        memory += [_footprint(daemon)[0]] if left > 0 else []
        time.sleep(0.5)
    return memory, lives, sum(checked.value for _, checked in seats)


def soak(directory, clients, seconds):
    flags = f"--ssd={directory}:256M", f"--store={Directory(directory, 512 << 20).start().url}"
    daemon = Daemon(directory / "ucmd.sock", ["--dram=128M", "--quota=model@0:30%", *flags])
    try:
        _, descriptors, threads = _footprint(await_serving(daemon.start()))
        memory, lives, checked_bytes = _come_and_go(daemon, clients, seconds)
        eventually(lambda: not daemon.stats()["clients"], 30)
        eventually(lambda: daemon.dram()["held_bytes"] == daemon.dram()["holds"] == 0, 30)
        eventually(
            lambda: _footprint(daemon)[1] <= descriptors and _footprint(daemon)[2] <= threads, 30
        )
        assert daemon.stats()["traffic"]["missed_blocks"]["damaged"] == 0
    finally:
        daemon.clean_up()
    quarter = len(memory) // 4
    third, last = (statistics.median(memory[n * quarter :][:quarter]) for n in (2, 3))
    print(f"{lives:,} clients checked {checked_bytes / 1e9:.1f} GB. No page is held.")
    print(f"Descriptors are back at {descriptors}, and threads at {threads}.")
    print(f"Memory: {third / 1e6:.1f} MB in the third quarter, {last / 1e6:.1f} MB in the last.")
    return checked_bytes, last / third


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ucmd-soak-") as scratch:
        _, growth = soak(Path(scratch), options.clients, 60 * options.minutes)
    assert growth <= _MOST_GROWTH, "memory grows"
