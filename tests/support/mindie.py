"""Makes the calls that MindIE makes of a memory pool, in its order and with its nesting.

MindIE needs an Ascend card, so this stands in for it. The scheduler and each rank have a process.
"""

import json
import zlib

import torch

from support import manual
from support.child import Child, tell

MODEL, LAYERS, BLOCKS, BLOCK_TOKENS = "my_model", 3, 64, 128
BLOCK_BYTES = LAYERS * 2 * BLOCK_TOKENS * 2 * 16 * 2

_FACTORY = """
def create_pool(backend, config_path, role="scheduler", **given):
    assert backend == "unifiedcache"
    from .unifiedcache_mempool import UnifiedCacheMempool

    return UnifiedCacheMempool(config_path, role, **given)
"""


def save_package(site):
    folder = site / "mindie_llm/text_generator/mempool"
    folder.mkdir(parents=True)
    (site / "mindie_llm/__init__.py").touch()
    (folder / "factory.py").write_text(_FACTORY)
    return folder


def save_weights(folder, content, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    (folder / "model.safetensors").write_bytes(content)
    return folder


def save_configs(folder, weights, ranks=1, backend=None, deployment=None, model=None, **options):
    folder.mkdir()
    own = {"modelName": MODEL, "modelWeightPath": str(weights), "worldSize": ranks, **(model or {})}
    config = {
        **json.loads(f"{{{manual.snippets('docs/mindie.md', 'json')[0]}}}"),
        "ModelDeployConfig": {"maxSeqLen": 8192, "ModelConfig": [own], **(deployment or {})},
        "ScheduleConfig": {"cacheBlockSize": BLOCK_TOKENS},
        **(backend or {}),
    }
    (folder / "config.json").write_text(json.dumps({"BackendConfig": config}))
    (path_key,) = json.loads(manual.snippets("docs/mindie.md", "json")[1])
    (folder / "pool.json").write_text(json.dumps({path_key: "config.json", **options}))
    return folder / "pool.json"


def hashes(seed, count):
    return [(zlib.crc32(f"{seed} {at}".encode()) << 32) + at for at in range(count)]


class Server:
    def __init__(self, site, config, ranks):
        self.ranks = ranks
        self.children = [
            Child(_serve, site, config, rank, start_method="forkserver")
            for rank in (*range(ranks), None)
        ]
        for child in self.children:
            child.receive()

    def look_up(self, blocks, one_by_one=False):
        """The blocks that the scheduler takes for computed."""
        keys = [self._key(block, rank) for block in blocks for rank in range(self.ranks)]
        found = self.ask_scheduler(keys, one_by_one)
        assert [type(each) for each in found] == [bool] * len(keys)
        return [*found, False].index(False) // self.ranks

    def ask_scheduler(self, keys, one_by_one=False):
        self.children[-1].resume((_exists_each if one_by_one else _batch_exist, keys))
        return self.children[-1].receive()

    def begin(self, call, blocks, ranks=None):
        self._busy = range(self.ranks) if ranks is None else ranks
        for rank in self._busy:
            self.children[rank].resume((call, [self._key(block, rank) for block in blocks]))

    def end(self):
        return [self.children[rank].receive() for rank in self._busy]

    def run(self, call, blocks, ranks=None):
        self.begin(call, blocks, ranks)
        return self.end()

    def prefill(self, *prompts):
        """One batch. Returns each prompt's hit, once every loaded byte has been checked."""
        hits = [self.look_up(blocks) for blocks in prompts]
        pairs = list(zip(prompts, hits, strict=True))
        if loaded := [block for blocks, hit in pairs for block in blocks[:hit]]:
            assert self.run(get, loaded) == ["right"] * self.ranks
        if computed := [block for blocks, hit in pairs for block in blocks[hit:]]:
            self.run(put, computed)
        return hits

    def close(self):
        for child in self.children:
            child.kill()

    def _key(self, block, rank):
        return f"{block}_{rank}_{self.ranks}_{MODEL}"


# The rest runs in the server's processes.


def _serve(pipe, site, config, rank):
    import sys

    sys.path.insert(0, str(site))
    from mindie_llm.text_generator.mempool.factory import create_pool

    shape = BLOCKS, BLOCK_TOKENS, 2, 16
    cache = [tuple(torch.zeros(shape, dtype=torch.bfloat16) for _ in "KV") for _ in range(LAYERS)]
    given = {} if rank is None else {"role": "worker", "device_id": rank, "kv_caches": cache}
    pool = create_pool("unifiedcache", str(config), **given)
    answer = None
    while True:
        call, keys = tell(pipe, answer)
        answer = call(pool, cache, keys)


def _batch_exist(pool, cache, keys):
    return pool.batch_exist(keys)


def _exists_each(pool, cache, keys):
    found = [True]
    for key in keys:
        found.append(found[-1] and pool.exists(key))
    return found[1:]


def _nested(cache, count):
    ids = torch.randperm(BLOCKS)[:count].numpy()
    return [[[keys[block], values[block]] for keys, values in cache] for block in ids]


def _contents(key):
    seeded = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.randn(LAYERS, 2, BLOCK_TOKENS, 2, 16, generator=seeded).bfloat16()


def _pairs(keys, tensors):
    for key, block in zip(keys, tensors, strict=True):
        for layer, contents in zip(block, _contents(key), strict=True):
            yield from zip(layer, contents, strict=True)


def put(pool, cache, keys):
    tensors = _nested(cache, len(keys))
    for tensor, contents in _pairs(keys, tensors):
        tensor.copy_(contents)
    stored = pool.put(keys, tensors)
    for tensor, _ in _pairs(keys, tensors):  # MindIE may use the blocks again at once.
        tensor.zero_()
    return stored


def get(pool, cache, keys):
    """Like MindIE, it ignores the result."""
    tensors = _nested(cache, len(keys))
    for tensor, _ in _pairs(keys, tensors):
        tensor.zero_()
    try:
        pool.get(keys, tensors)
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return "right" if all(torch.equal(*pair) for pair in _pairs(keys, tensors)) else "wrong"


def reallocate(pool, cache, keys):
    cache[:] = [tuple(map(torch.zeros_like, layer)) for layer in cache]
