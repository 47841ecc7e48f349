"""vLLM's real scheduler and cache manager with the real connector, around a model that is made up.

It is for caches whose kernels need a GPU. A token's KV is a hash of all tokens up to it. Each pass
checks every slot that the layers would read, and then writes those of the new tokens.
"""

import itertools
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from engines.vllm.engine import connector
from ucmd.engine_shims.vllm import connector as our_connector
from ucmd.engine_shims.vllm import ranks, splits, watch

BLOCKS = 400


class Layer(NamedTuple):
    manager: type
    block_size: int = 16
    params: dict = {}  # noqa: RUF012
    shares_tokens: bool = False  # Under decode context parallelism.

    def read_from(self, request, first):
        """The first token whose KV is read when a pass begins at `first`."""
        params = self.params
        if self.manager is managers.DFlashSlidingWindowManager:
            return request.num_tokens - params["sliding_window"] + 1
        if self.manager is managers.SlidingWindowManager:
            return max(first - params["sliding_window"] + 1, request.replay_start or 0)
        if self.manager is managers.ChunkedLocalAttentionManager:
            return first - first % params["attention_chunk_size"]
        return first if self.manager is managers.CircularBufferManager else 0


class _Attention(torch.nn.Module):
    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: "made up")


class _Group:
    """Stands for torch's process groups, among threads."""

    def __init__(self, size):
        self.world_size, self.cpu_group = size, None
        self.local, self._barrier, self._values = threading.local(), threading.Barrier(size), {}

    @property
    def rank_in_group(self):
        return self.local.rank if self.world_size > 1 else 0

    def barrier(self):
        self._barrier.wait(60)

    def all_gather_object(self, values, value, _):
        self._values[self.rank_in_group] = value
        self.barrier()
        values[:] = map(self._values.get, range(self.world_size))
        self.barrier()


class SimulatedEngine:
    def __init__(self, model, layers, decode_ranks=1, prefill_ranks=1):
        self._layers, self._decode_ranks = layers, decode_ranks
        self._names = itertools.count()
        self.wrong = 0
        config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            block_size=16,
            max_num_batched_tokens=128,
            max_num_seqs=8,
            max_model_len=2048,
            kv_transfer_config=KVTransferConfig(**connector()),
        ).create_engine_config()
        config.parallel_config.decode_context_parallel_size = decode_ranks
        config.parallel_config.tensor_parallel_size = decode_ranks
        config.parallel_config.prefill_context_parallel_size = prefill_ranks
        config.cache_config.num_gpu_blocks = BLOCKS
        cache = caches.KVCacheConfig(BLOCKS, [], list(map(_group, itertools.count(), layers)))
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self.block_tokens, cache.hash_block_size = sizes
        cache.cache_hit_alignment_tokens = self.block_tokens
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), *sizes)
        self._start_workers(config, cache, decode_ranks * prefill_ranks)

    def ask(self, prompt, new_tokens=2):
        """Returns the tokens that were loaded. The reply's tokens are all 7."""
        options = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        request = Request(str(next(self._names)), prompt, options, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)
        loaded = 0
        for _ in range(100_000):
            if not self.scheduler.has_requests():
                return loaded
            orders = self.scheduler.schedule()
            loaded += sum(len(load.keys) for load in orders.kv_connector_metadata.loads) * (
                self.block_tokens
            )
            outputs = [self._execute(rank, orders) for rank in range(len(self._workers))]
            self.scheduler.update_from_output(orders, self._aggregator.aggregate(outputs))
        raise AssertionError("the request never ends")

    def close(self):
        for each in (self.scheduler.connector, *self._workers):
            each.shutdown()

    def _start_workers(self, config, cache, count):
        layers = {f"layer {number}": _Attention() for number in range(len(self._layers))}
        config.compilation_config.static_forward_context.update(layers)
        model, world = torch.nn.ModuleList(layers.values()), _Group(count)
        model.weight = torch.nn.Parameter(torch.ones(4))
        self._workers = [
            KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
            for _ in range(count)
        ]
        self._tensors = [
            [torch.zeros(BLOCKS, layer.block_size, dtype=torch.int64) for layer in self._layers]
            for _ in range(count)
        ]

        def start(rank):
            world.local.rank = rank
            self._workers[rank].register_kv_caches(
                dict(zip(layers, self._tensors[rank], strict=True))
            )
            return self._workers[rank].get_handshake_metadata()

        def decode_group():
            rank = world.rank_in_group % self._decode_ranks
            return SimpleNamespace(rank_in_group=rank, world_size=self._decode_ranks)

        def tensor_rank():
            return decode_group().rank_in_group

        with (
            mock.patch.multiple(
                ranks,
                get_world_group=lambda: world,
                get_pp_group=lambda: _Group(1),
                get_dcp_group=decode_group,
                get_tensor_model_parallel_rank=tensor_rank,
            ),
            mock.patch.object(splits, "get_tensor_model_parallel_rank", tensor_rank),
            mock.patch("torch.distributed.all_gather_object", world.all_gather_object),
            mock.patch.object(watch, "loaded_models", return_value=[model]),
            mock.patch.object(
                our_connector,
                "get_kv_transfer_group",
                side_effect=lambda: self._workers[world.rank_in_group],
            ),
            ThreadPoolExecutor(count) as threads,
        ):
            handshakes = list(threads.map(start, range(count)))
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshakes[0]})
        self._aggregator = KVOutputAggregator(count)

    def _execute(self, rank, orders):
        ours, names, sampled = self._workers[rank], list(orders.num_scheduled_tokens), []
        ours.handle_preemptions(orders.kv_connector_metadata)
        for name in names:
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens  # The scheduler has moved it on already.
            self._forward(rank, request, end - orders.num_scheduled_tokens[name], end)
            sampled.append([7] if end == request.num_tokens else [])
        ours.wait_for_save()
        results = ours.get_transfer_results(orders.finished_req_ids)
        output = KVConnectorOutput(finished_recving=results.finished_recving)
        output.kv_connector_worker_meta = ours.build_connector_worker_meta()
        return ModelRunnerOutput(names, sampled, kv_connector_output=output)

    def _forward(self, rank, request, first, end):
        texts = (str(token).encode() for token in request.all_token_ids)
        values = list(itertools.accumulate(texts, lambda crc, t: zlib.crc32(t, crc), initial=1))
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for layer, tensor, table in zip(self._layers, self._tensors[rank], tables, strict=True):
            if layer.manager is managers.CircularBufferManager:
                continue
            count = self._decode_ranks if layer.shares_tokens else 1
            for token in range(max(min(layer.read_from(request, first), first), 0), end):
                block, slot = divmod(token // count, layer.block_size)
                if token % count != rank % count:
                    continue
                if token < first:
                    self.wrong += int(tensor[table[block], slot]) != values[token + 1]
                elif table[block]:  # 0 is the null block.
                    tensor[table[block], slot] = values[token + 1]


def _group(number, layer):
    spec = caches.AttentionSpec(
        block_size=layer.block_size,
        num_kv_heads=1,
        head_size=1,
        dtype=torch.float32,
        dcp_sharded=layer.shares_tokens,
    )
    manager = caches.ManagerConfig(layer.manager, layer.manager.Params(**layer.params))
    return caches.KVCacheGroup.from_layers(
        {f"layer {number}": caches.KVCacheLayerConfig(manager, spec)}
    )
