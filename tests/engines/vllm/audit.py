"""Checks, inside an engine, that each load brings the very bytes that were saved under its keys.

A load's blocks are first filled with NaN. Whatever a failed load leaves unwritten then shows in
the output, if anything reads it.
"""

from collections import Counter, defaultdict

import torch
import xxhash

from ucmd import Client


class Audit:
    def __init__(self):
        self.counts = Counter()
        self.wrong = []  # The group and position of each block whose bytes nobody had saved.
        self.digests = defaultdict(set)  # A key has several if it was computed in several ways.
        self.cut = None  # Given a load's length, returns how many of its blocks are to arrive.
        self.around = lambda start: start()  # Starts each transfer, and may add a fault.


def install(llm):
    """Call it before the engine's first request. The audit is then `llm.audit`."""
    llm.audit = Audit()
    open_cache = Client.open

    def open_audited(client, namespace, tensors=None, *shard, **options):
        if tensors is None:
            return open_cache(client, namespace)
        return _Cache(open_cache(client, namespace, tensors, *shard, **options), tensors, llm.audit)

    Client.open = open_audited


def findings(llm):
    """The counts so far, and the wrong blocks since the last call."""
    wrong, llm.audit.wrong = llm.audit.wrong, []
    return llm.audit.counts, wrong


class _Cache:
    def __init__(self, kv, tensors, audit):
        self._kv, self._tensors, self.audit = kv, tensors, audit

    def __getattr__(self, name):
        return getattr(self._kv, name)

    def store(self, keys, block_ids, *arguments, **options):
        for group, position, layers in self.blocks(block_ids):
            self.audit.digests[group, keys[position]].add(_digest(layers))
        return self.audit.around(lambda: self._kv.store(keys, block_ids, *arguments, **options))

    def load(self, keys, block_ids, **options):
        self.spoil(block_ids, 0)
        transfer = self.audit.around(lambda: self._kv.load(keys, block_ids, **options))
        return _Load(self, transfer, keys, block_ids)

    def blocks(self, block_ids):
        for group, ids in enumerate(block_ids):
            for position, block in enumerate(ids):
                if block is not None:
                    yield group, position, [tensor[block] for tensor in self._tensors[group]]

    def spoil(self, block_ids, start):
        for _, position, layers in self.blocks(block_ids):
            if position >= start:
                for layer in layers:
                    layer.view(torch.uint8).fill_(0xFF)


class _Load:
    def __init__(self, cache, transfer, keys, block_ids):
        self._cache, self._transfer = cache, transfer
        self._keys, self._block_ids = keys, block_ids
        self._loaded = None

    def __getattr__(self, name):
        return getattr(self._transfer, name)

    def wait(self, *timeout):
        if self._loaded is None:
            self._loaded = self._check(self._transfer.wait(*timeout))
        return self._loaded

    def _check(self, loaded):
        audit = self._cache.audit
        if audit.cut and loaded == len(self._keys):
            loaded = audit.cut(loaded)
            self._cache.spoil(self._block_ids, loaded)
        if loaded < len(self._keys):
            audit.counts["failed loads"] += 1
            return loaded
        audit.counts["whole loads"] += 1
        for group, position, layers in self._cache.blocks(self._block_ids):
            audit.counts["blocks compared"] += 1
            if _digest(layers) not in audit.digests[group, self._keys[position]]:
                audit.wrong.append((group, position))
        return loaded


def _digest(layers):
    return tuple(
        xxhash.xxh3_128_digest(layer.contiguous().view(torch.uint8).numpy()) for layer in layers
    )
