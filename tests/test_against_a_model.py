"""The index, the allocator and the LRU policy, against a plain model of what they should do."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.engine import prompt
from ucmd import block_hashes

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

    def store(self, chain):
        for position in range(self.lookup(chain), len(chain)):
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
