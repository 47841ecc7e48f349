"""One model's KV, split over ranks in any way. Every byte follows from its key and its place."""

from typing import NamedTuple

import numpy as np

from support.engine import POISON, content, prompt
from ucmd import Client, Namespace, Slice, block_layout

NHD, HND = (0, 1, 2), (1, 0, 2)  # The order in memory of tokens, heads and a head's bytes.


class Model(NamedTuple):
    layers: int = 4
    tokens: int = 16
    heads: int = 4
    width: int = 128
    windows: tuple = (None,)  # The layers take turns among the groups.

    @property
    def block_bytes(self):
        return self.layers * self.tokens * self.heads * self.width

    def truth(self, keys):
        return content(keys, self.block_bytes).reshape(len(keys), *self[:4])


def shares(count, parts):
    """With more parts than there are things, each is replicated."""
    if parts > count:
        return [range(at := part * count // parts, at + 1) for part in range(parts)]
    return [range(part * count // parts, (part + 1) * count // parts) for part in range(parts)]


class HostMemory:
    def allocate(self, size):
        return np.zeros(size, np.uint8)

    def upload(self, buffer, data):
        buffer[:] = data

    def download(self, buffer):
        return buffer


def _view(buffer, offset, shape, strides):
    if isinstance(buffer, np.ndarray):
        return np.lib.stride_tricks.as_strided(buffer[offset:], shape, strides)
    return buffer.as_strided(shape, strides, offset)


class Rank:
    def __init__(self, model, layers, heads, blocks, order, padding, memory):
        self.model, self.layers, self.heads, self._memory = model, layers, heads, memory
        shape, strides, stride = (model.tokens, len(heads), model.width), [0] * 3, 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * shape[dim] + padding
        self._places = {
            layer: (at * blocks * stride, (blocks, *shape), (stride, *strides))
            for at, layer in enumerate(layers)
        }
        self._size = len(layers) * blocks * stride
        self.buffer = memory.allocate(self._size)
        groups = len(model.windows)
        self.by_group = [[n for n in layers if n % groups == group] for group in range(groups)]
        self.tensors = [[self._layer(self.buffer, n) for n in group] for group in self.by_group]
        self.layouts = [
            block_layout(views, self._slices(numbers, views)) if views else None
            for numbers, views in zip(self.by_group, self.tensors, strict=True)
        ]

    def fill(self, keys=(), ids=()):
        host, truth = np.full(self._size, POISON, np.uint8), self.model.truth(keys)
        for layer in self.layers:
            self._layer(host, layer)[list(ids)] = truth[:, layer][:, :, self.heads]
        self._memory.upload(self.buffer, host)

    def holds(self, keys, ids, layers=None):
        """The keys' blocks, as far as each layer's window reaches."""
        host, truth = self._memory.download(self.buffer), self.model.truth(keys)
        for layer in self.layers if layers is None else layers:
            window = self.model.windows[layer % len(self.model.windows)]
            last = slice(-window if window else 0, None)
            found = self._layer(host, layer)[list(ids)]
            if not np.array_equal(found[last], truth[last, layer][:, :, self.heads]):
                return False
        return True

    def _layer(self, buffer, layer):
        return _view(buffer, *self._places[layer])

    def _slices(self, numbers, views):
        pairs = zip(numbers, views, strict=True)
        return [Slice(f"layer {number}", view, 2, self.heads.start) for number, view in pairs]


class SplitEngine:
    """Like `Engine`, with a shard for each of `ranks` shares of the heads in each of `stages`."""

    def __init__(
        self,
        client,
        ranks=1,
        stages=1,
        model=Model(),  # noqa: B008
        *,
        name="split@1",
        blocks=16,
        order=NHD,
        padding=0,
        memory=None,
    ):
        self.client = client if isinstance(client, Client) else Client(client, timeout=10)
        self.model, self._blocks = model, blocks
        self.ranks = {
            f"stage {stage} rank {rank}": Rank(
                model, layers, heads, blocks, order, padding, memory or HostMemory()
            )
            for stage, layers in enumerate(shares(model.layers, stages))
            for rank, heads in enumerate(shares(model.heads, ranks))
        }
        layouts = {shard: rank.layouts for shard, rank in self.ranks.items()}
        self.namespace = Namespace(name, model.tokens, layouts, model.windows)
        self.open(self.namespace)
        self._random = np.random.default_rng(ranks)

    def open(self, namespace):
        self.caches = {
            shard: self.client.open(namespace, rank.tensors, shard, layers=rank.by_group)
            for shard, rank in self.ranks.items()
        }
        self.kv = next(iter(self.caches.values()))

    def ids(self, count):
        return self._random.permutation(self._blocks)[:count]

    def store(self, keys, shards=None, **options):
        counts = []
        for shard in shards or self.ranks:
            self.ranks[shard].fill(keys, ids := self.ids(len(keys)))
            grouped = [ids] * len(self.model.windows)
            counts.append(self.caches[shard].store(keys, grouped, **options).wait(60))
        return min(counts)

    def load(self, keys, **options):
        counts = []
        for shard, rank in self.ranks.items():
            rank.fill()
            ids = self.ids(len(keys))
            transfer = self.caches[shard].load(keys, [ids] * len(self.model.windows), **options)
            counts.append(count := transfer.wait(60))
            assert not count or rank.holds(keys[:count], ids[:count]), "loaded the wrong bytes"
        return min(counts)

    def peek(self, keys):
        match = self.kv.match(keys)
        self.kv.release(match.hold)
        return match.longest


def check_every_pairing(client, sizes, seed, memory=None):
    """What each split of a random model stores, every other loads. Returns how many pairs did."""
    random = np.random.default_rng(seed)
    model = Model(
        layers=int(random.integers(2, 6)),
        tokens=int(random.choice([1, 3, 16])),
        heads=int(random.choice([1, 3, 5, 7, 8])),
        width=int(random.choice([1, 6, 20, 64, 1000])),
        windows=(None,) if seed % 2 else (None, 2),
    )
    engines = [
        SplitEngine(
            client,
            ranks,
            stages,
            model,
            name=f"model {seed}@1",
            blocks=5,
            order=(NHD, HND)[random.integers(2)],
            padding=int(random.choice([0, 0, 1, 16])),
            memory=memory,
        )
        for ranks, stages in sizes
    ]
    pairs = 0
    for number, writer in enumerate(engines):
        assert writer.store(keys := prompt(number, 3)) == 3
        for reader in engines:
            assert reader.load(keys, layer_wise=random.random() < 0.5) == 3, model
            pairs += 1
    return pairs
