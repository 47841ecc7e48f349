"""The index, the allocator and the policies, against plain models of what they should do."""

import itertools
import random
import signal
import threading

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.daemon import eventually
from support.engine import HybridEngine, Pool, prompt
from ucmd import Client, Namespace, _native, block_hashes, block_layout
from ucmd.ipc.wire import control

PAGE = 4096
PAGES = 96
BLOCK_BYTES = (100, PAGE + 4, 5 * PAGE, 11 * PAGE - 8)


class ModelCache:
    """A block is (engine, its tokens and all before them)."""

    def __init__(self):
        self.last_used = {}
        self.held = []
        self._clock = itertools.count()

    def used_pages(self):
        return sum(_pages(engine) for engine, _ in self.last_used)

    def lookup(self, chain):
        hit = list(itertools.takewhile(self.last_used.__contains__, chain))
        self.last_used.update(dict.fromkeys(hit, next(self._clock)))
        return len(hit)

    def store(self, chain, start=0):
        """Stores the chunk from `start` on, and returns how far it got."""
        if start > 0 and chain[start - 1] not in self.last_used:
            return start
        for position in range(start + self.lookup(chain[start:]), len(chain)):
            while self.used_pages() + _pages(chain[position][0]) > PAGES:
                kept = {(engine, tokens[:-1]) for engine, tokens in self.last_used}
                kept.update(chain, *self.held)
                leaves = [block for block in self.last_used if block not in kept]
                if not leaves:
                    return position
                del self.last_used[min(leaves, key=self.last_used.get)]
            self.last_used[chain[position]] = next(self._clock)
        return len(chain)


def _pages(engine):
    return -(-BLOCK_BYTES[engine] // PAGE)


def test_the_daemon_behaves_like_the_model(start_daemon, start_engine):
    daemon = start_daemon(
        "--policy", "lru", "--page-size", PAGE, "--hold-seconds", 600, dram=PAGES * PAGE
    )
    engines = [start_engine(daemon.socket, blocks=PAGES, block_bytes=n) for n in BLOCK_BYTES]
    examples = itertools.count(1)
    requests = st.tuples(
        st.sampled_from(range(len(engines))),
        st.lists(st.integers(0, 2), min_size=1, max_size=14).map(tuple),
    )

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.holds, self.seen, self.salt = ModelCache(), [], [], next(examples)
            self.prefills = []
            # Filling the arena with one prompt is a known state to begin from.
            assert engines[0].store(prompt(self.salt, PAGES)) == PAGES
            self.model.store(self.unpack((0, (9,) * PAGES))[2])

        def unpack(self, request):
            engine, tokens = request
            chain = [(engine, tokens[: n + 1]) for n in range(len(tokens))]
            return engines[engine], block_hashes(tokens, 1, salt=str(self.salt)), chain

        def earlier(self, choice):
            return self.unpack(self.seen[choice % len(self.seen)])

        @rule(request=requests)
        def store(self, request):
            self.seen.append(request)
            engine, keys, chain = self.unpack(request)
            assert engine.store(keys) == self.model.store(chain)

        @rule(request=requests)
        def begin_prefill(self, request):
            self.seen.append(request)
            engine, keys, chain = self.unpack(request)
            hit = engine.peek(keys)
            assert hit == self.model.lookup(chain)
            self.prefills.append((request, hit))

        @precondition(lambda self: self.prefills)
        @rule(choice=st.integers(0, 99), chunk=st.integers(1, 4))
        def store_a_chunk(self, choice, chunk):
            request, start = self.prefills.pop(choice % len(self.prefills))
            engine, keys, chain = self.unpack(request)
            end = min(start + chunk, len(keys))
            assert start + engine.store(keys[start:end]) == self.model.store(chain[:end], start)
            if end < len(keys):
                self.prefills.append((request, end))

        @precondition(lambda self: self.seen)
        @rule(choice=st.integers(0, 99))
        def load(self, choice):
            engine, keys, chain = self.earlier(choice)
            assert engine.load(keys) == self.model.lookup(chain)

        @precondition(lambda self: self.seen)
        @rule(choice=st.integers(0, 99))
        def hold(self, choice):
            engine, keys, chain = self.earlier(choice)
            match = engine.kv.match(keys)
            assert match.longest == self.model.lookup(chain)
            self.holds.append((engine, keys, chain, match.hold))
            self.model.held.append(chain[: match.longest])

        @precondition(lambda self: self.holds)
        @rule()
        def load_and_release(self):
            engine, keys, chain, hold = self.holds.pop(0)
            assert engine.load(keys) == self.model.lookup(chain) >= len(self.model.held.pop(0))
            engine.kv.release(hold)

        @invariant()
        def counts_agree(self):
            dram = daemon.dram()
            assert dram["blocks"] == len(self.model.last_used)
            assert dram["used_bytes"] == PAGE * self.model.used_pages()
            assert dram["held_bytes"] == 0

        def teardown(self):
            for engine, _, _, hold in self.holds:
                engine.kv.release(hold)

    seeded = settings(derandomize=True, deadline=None, max_examples=60, stateful_step_count=60)
    run_state_machine_as_test(Machine, settings=seeded)


@pytest.mark.parametrize("policy", _native.policy_names())
def test_shards_that_store_chunks_at_their_own_pace(start_daemon, cleanups, policy):
    """A hit is the right bytes of what every shard offered, and every whole block is reachable."""
    daemon = start_daemon("--policy", policy, "--page-size", PAGE, dram=48 * PAGE)
    client = cleanups.enter_context(Client(daemon.socket, required=True, timeout=30))
    pools = {"a": Pool(14, 100), "b": Pool(14, PAGE + 4)}
    layouts = {name: [block_layout(pool.tensors)] for name, pool in pools.items()}
    scheduler = client.open(namespace := Namespace("model", 1, layouts))
    workers = {name: client.open(namespace, pool.tensors, name) for name, pool in pools.items()}
    examples = itertools.count()

    def usable(keys):
        match = scheduler.match(keys)
        scheduler.release(match.hold)
        return match.longest

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            control.ask(daemon.socket, "purge")
            self.salt, self.prompts, self.queues = str(next(examples)), [], []
            self.offered = {name: set() for name in pools}

        @rule(tokens=st.lists(st.integers(0, 2), min_size=1, max_size=14), named=st.booleans())
        def begin(self, tokens, named):
            keys = block_hashes(tokens, 1, salt=self.salt)
            self.prompts.append(keys)
            match = scheduler.request(keys).match() if named else scheduler.match(keys)
            hit = keys[: match.longest]
            for name, pool in pools.items():
                assert self.offered[name].issuperset(hit)
                pool.poison()
                assert workers[name].load(hit, range(len(hit))).wait() == len(hit)
                assert not hit or pool.holds(hit, slice(len(hit)))
                self.queues.append((name, keys[len(hit) :]))
            scheduler.release(match.hold)

        @precondition(lambda self: self.queues)
        @rule(choice=st.integers(0, 99), chunk=st.integers(1, 5))
        def store_a_chunk(self, choice, chunk):
            name, rest = self.queues.pop(choice % len(self.queues))
            if keys := rest[:chunk]:
                pools[name].fill(keys, slice(len(keys)))
                workers[name].store(keys, range(len(keys))).wait()
                self.offered[name].update(keys)
                self.queues.append((name, rest[chunk:]))

        def teardown(self):
            while self.queues:
                self.store_a_chunk(len(self.queues) // 2, 2)
            stats = daemon.stats()
            whole = sum(each["entries"] for each in stats["namespaces"]) - stats["dram"]["blocks"]
            assert whole == len({key for keys in self.prompts for key in keys[: usable(keys)]})

    # The policy remembers earlier examples, so a failing one cannot be shrunk.
    seeded = settings(
        derandomize=True,
        deadline=None,
        max_examples=20,
        stateful_step_count=60,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(Machine, settings=seeded)


@pytest.mark.parametrize("backend", ["drive", "store"])
def test_nothing_that_was_flushed_is_lost_below_dram(start_daemon, cleanups, directory, backend):
    """DRAM holds a few prompts and the backend all. So after a flush, the model is a plain set."""
    (directory / backend).mkdir()
    flags = {
        "drive": ["--ssd", f"{directory}/drive:256M"],
        "store": ["--store", f"file://{directory}/store?size=1G", "--store-wait", 30],
    }
    daemon = start_daemon(*flags[backend], "--policy", "lru", dram="4M")
    engine = HybridEngine(daemon.socket, timeout=10)
    cleanups.callback(engine.client.close)
    choose, flushed, prompts = random.Random(0), set(), []

    def serves():
        stats = daemon.stats()
        return [each["state"] for each in stats["ssd"]["drives"] + stats["stores"]] == ["serving"]

    def store():
        tokens = [choose.randrange(3) for _ in range(choose.randint(1, 20))]
        prompts.append(keys := block_hashes(tokens, 1))
        for first in range(0, len(keys), chunk := choose.randint(1, 8)):
            assert engine.store(keys[first : first + chunk]) == len(keys[first : first + chunk])
            daemon.flush()  # Or the next chunk may evict a window that a store has yet to get.
        flushed.update(keys)

    def load():
        keys = block_hashes([choose.randrange(3) for _ in range(20)], 1)
        keys = choose.choice([keys, *prompts])
        assert engine.kv.fetch(keys)
        hit = len(list(itertools.takewhile(flushed.__contains__, keys)))
        assert engine.peek(keys) == engine.load(keys[:hit]) == hit

    def stop_the_worker():
        (worker,) = daemon.workers()
        worker.suspend()
        threading.Timer(0.1, worker.resume).start()
        load()
        eventually(lambda: worker.status() != "stopped")

    def kill_the_worker():
        (worker,) = daemon.workers()
        worker.kill()
        eventually(lambda: not worker.is_running() and serves(), 30)

    def restart():
        daemon.end(choose.choice([signal.SIGKILL, signal.SIGTERM]))
        eventually(lambda: not engine.client.connected)
        daemon.start()
        eventually(lambda: engine.client.connected and serves(), 30)

    def purge():
        assert not control.ask(daemon.socket, "purge", 60)["missed"]
        flushed.clear()

    eventually(serves, 30)
    faults = [*[stop_the_worker] * 4, *[kill_the_worker, restart] * 2, purge]
    for fault in choose.sample(faults, len(faults)):
        for _ in range(25):
            choose.choice([store, load])()
        fault()
    daemon.flush()
    assert daemon.dram()["held_bytes"] == 0
