"""Loads of what another split stored, and layer-wise loads, against ordinary loads."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.prompts import fresh_keys
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client, KVCache, Namespace, Slice, block_layout
from ucmd.ctl.private_daemon import private_daemon

# A block has 2 MiB: 16 tokens of keys and values, with heads of 128 in two bytes each.
_LAYERS, _TOKENS, _HEADS, _HEAD_BYTES = 32, 16, 8, 512
_BLOCK_BYTES = _LAYERS * _TOKENS * _HEADS * _HEAD_BYTES
_PAIRS = ((1, 2), (2, 1), (2, 4), (4, 2), (1, 8), (8, 1))
_PASSES = 15


def open_ranks(client: Client, memory: np.ndarray, ranks: int, by_head: bool) -> list[KVCache]:
    heads = _HEADS // ranks
    shape, dim = ((heads, _TOKENS), 1) if by_head else ((_TOKENS, heads), 2)
    pools = [list(pool) for pool in memory.reshape(ranks, _LAYERS, -1, *shape, _HEAD_BYTES)]
    layouts = {
        str(rank): [
            block_layout(pool, [Slice(str(n), t, dim, rank * heads) for n, t in enumerate(pool)])
        ]
        for rank, pool in enumerate(pools)
    }
    namespace = Namespace(f"bench {by_head}", _TOKENS, layouts)
    return [client.open(namespace, pool, str(rank)) for rank, pool in enumerate(pools)]


def stored_by(ranks: list[KVCache], ids: np.ndarray) -> list[bytes]:
    keys = fresh_keys(len(ids))
    assert all(kv.store(keys, ids).wait() == len(ids) for kv in ranks)
    return keys


def load_seconds(ranks: list[KVCache], keys: list[bytes], ids: np.ndarray) -> float:
    start = time.perf_counter()
    assert all(kv.load(keys, ids).wait() == len(ids) for kv in ranks)
    return time.perf_counter() - start


def across_splits(client: Client, memory: np.ndarray, ids: np.ndarray) -> Iterator[list[str]]:
    for writers, readers in _PAIRS:
        row = [f"{writers} to {readers}"]
        for by_head in (True, False):
            other, own = (open_ranks(client, memory, n, by_head) for n in (writers, readers))
            prompts = stored_by(own, ids), stored_by(other, ids)
            passes = [[load_seconds(own, keys, ids) for keys in prompts] for _ in range(_PASSES)]
            usual, gathered = map(statistics.median, zip(*passes, strict=True))
            row.append(f"{memory.nbytes / 1e9 / gathered:.1f} GB/s, {usual / gathered:.2f}")
        yield row


def layer_wise(client: Client, memory: np.ndarray, ids: np.ndarray) -> Iterator[list[str]]:
    (kv,) = open_ranks(client, memory, 1, True)
    keys, passes = stored_by([kv], ids), []
    for _ in range(3 * _PASSES):
        usual, start, ready = load_seconds([kv], keys, ids), time.perf_counter(), []
        transfer = kv.load(keys, ids, layer_wise=True)
        for layer in range(_LAYERS):
            assert transfer.wait_layer(layer) == len(ids)
            ready.append(time.perf_counter() - start)
        assert transfer.wait_granted()
        transfer.wait()
        passes.append((usual, ready[0], ready[-1]))
    usual, first, last = map(statistics.median, zip(*passes, strict=True))
    yield ["An ordinary load", f"{1e3 * usual:.2f} ms", ""]
    yield ["The last layer", f"{1e3 * last:.2f} ms", f"{usual / last:.2f} of its speed"]
    yield ["Layer 0", f"{1e3 * first:.2f} ms", f"{first / last:.1%} of the load"]


def main() -> None:
    blocks = 16 if wants_quick_run(__doc__) else 128
    memory = np.ones(blocks * _BLOCK_BYTES, np.uint8)
    ids = np.random.default_rng(0).permutation(blocks)
    with (
        private_daemon("--dram", str(5 * memory.nbytes)) as socket,
        Client(socket, required=True, timeout=10) as client,
    ):
        print_table(("Ready", "After", "Ratio"), layer_wise(client, memory, ids))
        columns = "Ranks", "Heads outermost, and ratio", "Tokens outermost, and ratio"
        print_table(columns, across_splits(client, memory, ids))


if __name__ == "__main__":
    main()
