"""SGLang's own radix cache, pools and allocators, driven as its scheduler drives them.

There is no model. What a token "computes" is bytes that follow from the tokens up to it.
"""

import ctypes
import itertools
import math
import os
import time
from array import array
from hashlib import shake_128
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hybrid_cache import linker_pool_assembler
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from engines.sglang.models import LINKER, PAGE, WINDOW
from support.daemon import eventually

ON_CPU = {"device": "cpu", "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 8}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8}
CONV_PARTS = [8, 8, 32]
KINDS = ["full", "hnd", "mla", "dsa", "swa", "mamba", "mla+mamba", "full+draft", "mla+draft"]


def make_pools(kind, size, page, dtype, ranks=1):
    """The request table and the allocator, of one among so many ranks."""
    heads = HEADS | {"head_num": max(HEADS["head_num"] // ranks, 1)}
    table = {"size": 4, "row_width": 1024, **ON_CPU}
    pool = {"size": size, "page_size": page, "dtype": dtype, **ON_CPU}
    requests = memory_pool.ReqToTokenPool(**table)
    if kind == "swa":
        layers = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
        cache = SWAKVPool(size_swa=size, **layers, **pool, **heads)
        return requests, SWATokenToKVPoolAllocator(size, size, page, dtype, "cpu", cache, False)
    if kind == "v4":
        sizes = {"swa_size": size, "c4_size": size // 4, "c128_size": size // 128}
        sizes |= {"c4_state_pool_size": size, "c128_state_pool_size": size, "max_num_reqs": 4}
        cache = DeepSeekV4TokenToKVPool(
            page_size=page,
            swa_page_size=page,
            dtype=torch.float8_e4m3fn,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            qk_nope_head_dim=448,
            qk_rope_head_dim=64,
            indexer_head_dim=128,
            layer_num=2,
            compression_ratios=[4, 128],
            **sizes | ON_CPU,
        )
        return requests, SWATokenToKVPoolAllocator(size, size, page, dtype, "cpu", cache, False)
    if "mamba" in kind:
        shape = Mamba2StateShape.create(
            tp_world_size=ranks,
            intermediate_size=32,
            n_groups=2,
            num_heads=4,
            head_dim=8,
            state_size=4,
            conv_kernel=4,
            conv_shard_groups=CONV_PARTS,
        )
        requests = memory_pool.HybridReqToTokenPool(
            mamba_size=size // 64,
            mamba_spec_state_size=4,
            cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
            mamba_layer_ids=[0, 2],
            enable_mamba_extra_buffer=True,
            **table,
        )
        cache = memory_pool.HybridLinearKVPool(
            full_attention_layer_ids=[1],
            mamba_pool=requests.mamba_pool,
            use_mla="mla" in kind,
            **pool | heads | LATENT,
        )
    elif kind in ("mla", "mla+draft"):
        cache = memory_pool.MLATokenToKVPool(layer_num=2, **pool, **LATENT)
    elif kind == "dsa":
        indexer = {"index_head_dim": 128, "kv_cache_dim": 24}
        cache = memory_pool.DSATokenToKVPool(layer_num=2, **pool, **LATENT, **indexer)
    elif kind == "fp4":
        cache = memory_pool.MHATokenToKVPoolFP4(layer_num=2, head_num=2, head_dim=32, **pool)
    else:
        layout = "hnd" if kind == "hnd" else None
        cache = memory_pool.MHATokenToKVPool(layer_num=2, kv_cache_layout=layout, **pool, **heads)
    allocator = PagedTokenToKVPoolAllocator(size, page, dtype, "cpu", cache, False)
    if "mamba" in kind:
        allocator.state = requests.state
    return requests, allocator


class Tree:
    """SGLang's settings are global, so only the latest Tree of a process should be used."""

    def __init__(
        self,
        socket,
        model,
        kind="full",
        size=2048,
        page=PAGE,
        dtype=torch.bfloat16,
        config=None,
        group=None,
        started_at=None,
        **settings,
    ):
        load_plugins()
        self.kind, self.page = kind, page
        self.rank = torch.distributed.get_rank(group) if group else 0
        self.ranks = torch.distributed.get_world_size(group) if group else 1
        self._rids = map(str, itertools.count())
        self._settings = get_context().override_server_args(
            model_path=model,
            page_size=page,
            enable_unified_cache_external_linker=True,
            unified_cache_external_linker_backend="dynamic",
            unified_cache_external_linker_config=LINKER | (config or {}),
            _mamba_cache_chunk_size=page,
            **{"device": "cpu"} | settings,
        )
        arguments = self._settings.install()
        self.requests, self.allocator = make_pools(kind, size, page, dtype, self.ranks)
        self.has_window, self.drafts = kind in ("swa", "v4"), ()
        if "draft" in kind:  # As EAGLE's, whose KV depends on the next token too.
            self.drafts = (make_pools("full", size, page, dtype, self.ranks)[1].get_kvcache(),)
        self.params = params = CacheInitParams(
            is_eagle=bool(self.drafts),
            sidecar_draft_device_pools=self.drafts,
            disable=False,
            req_to_token_pool=self.requests,
            token_to_kv_pool_allocator=self.allocator,
            page_size=page,
            sliding_window_size=WINDOW if self.has_window else None,
            enable_mamba_extra_buffer="mamba" in kind,
            tp_cache_group=group,
        )
        worker = SimpleNamespace(
            model_runner=SimpleNamespace(forward_stream=None),
            register_hicache_layer_transfer_counter=lambda counter: None,
        )
        context = TreeCacheBuildContext(
            arguments,
            params,
            self.has_window,
            "mamba" in kind,
            False,
            False,
            worker,
            None,
            1,
            0,
            None,
        )
        # An engine's process begins before it reads its weights. This one began before the test.
        with (
            mock.patch.dict(os.environ, UCM_SOCKET=str(socket)),
            mock.patch(
                "ucmd.engine_shims.sglang.identity._started_at",
                return_value=started_at or time.time(),
            ),
        ):
            self.cache = create_unified_radix_cache(context)

    def close(self):
        self.cache.linker_attachment.detach()

    def compute(self, tokens, settle=True, session_id=None, **request):
        """Puts the whole pages of `tokens` in the tree, as a prefill or a finished request does."""
        req = self._request(tokens, **request)
        key = RadixKey.from_req(req, array("q", tokens), is_bigram=bool(self.drafts))
        key = key.page_aligned(self.page)
        tokens = tokens[: len(key)]
        state, evicted = None, {}
        if self.has_window:
            slots = self.allocator.full_attn_allocator.alloc(len(tokens))
            kept = self.allocator.swa_attn_allocator.alloc(self._window(tokens))
            self.cache.kv_storage().bind_window("swa", slots[-len(kept) :], kept)
            evicted = {ComponentType.SWA: len(tokens) - len(kept)}
        else:
            slots = self.allocator.alloc(len(tokens))
        if "mamba" in self.kind:
            state = self.allocator.state.slots.alloc(1)
        for place, content in self._contents(tokens, slots, state):
            place.copy_(content)
        insert = InsertParams(
            key=key,
            value=slots,
            mamba_value=state,
            component_evicted_seqlens=evicted,
            session_id=session_id,
        )
        self.cache.insert(insert)
        if settle:
            self.settle()

    def enqueue(self, tokens, **request):
        """What the scheduler does in the step in which a request arrives."""
        req = self._request(tokens, **request)
        self.cache.linker.prefetch(req)
        self.cache.check_hicache_events()
        return req

    def hit(self, tokens, **request):
        """How many tokens a request finds cached, having checked every byte of them."""
        req = self.enqueue(tokens, **request)
        self.settle()
        assert self.cache.check_prefetch_progress(req.cache_request_handle)
        req.init_next_round_input(self.cache, cow_mamba=False)
        assert self.holds(tokens[: req.prefix_len], req.last_node), "wrong bytes"
        return req.prefix_len

    def load_back(self, tokens):
        """As the scheduler does in the mode `layer_wise`. Returns how many tokens it loads."""
        req = self.enqueue(tokens)
        req.init_next_round_input(self.cache, cow_mamba=False)
        count, _ = self.cache.linker.load_back(req)
        slots = self.cache.linker.private_load_indices.get(req.rid)
        index = self.cache.ready_to_load_host_cache()
        self.cache.linker.layer_done_counter.set_consumer(index)
        if count:  # Reading a layer's buffer through the pool is what waits for it.
            pool = self.allocator.get_kvcache()
            pool.get_key_buffer(1 if "mamba" in self.kind else pool.layer_num - 1)
            assert all(torch.equal(*pair) for pair in self._contents(tokens[:count], slots, None))
        assert self.cache.linker.finish_loads() == []
        return count

    def holds(self, tokens, node):
        if not tokens:
            return True
        slots, state = self.cache.path_device_indices(node), None
        if "mamba" in self.kind:
            state = self.cache.tree_core.get_component_device_value(node, ComponentType.MAMBA)
        return all(torch.equal(*pair) for pair in self._contents(tokens, slots, state))

    def settle(self):
        def idle():
            self.cache.check_hicache_events()
            linker = self.cache.linker
            return not (linker.prefetches or linker.pending_offloads or linker.pending_publications)

        eventually(idle, 30)

    def flush(self):
        self.cache.reset()
        self.requests.clear()
        self.allocator.clear()

    def _request(self, tokens, **request):
        return Req(next(self._rids), "", array("q", tokens), SamplingParams(), **request)

    def _window(self, tokens):
        return min(len(tokens), -(-WINDOW // self.page) * self.page)

    def _contents(self, tokens, slots, state):
        """Each part of the pools that belongs to `tokens`, as bytes, and what it should hold."""
        cache = self.allocator.get_kvcache()
        if self.kind == "v4":
            places = list(self._resolved_pages(cache, tokens, slots))
        else:
            places = list(self._pages(getattr(cache, "full_kv_pool", cache), slots, 0))
        shared = len(places) if "mla" in self.kind else 0
        for draft in self.drafts:
            places += [(end, f"draft {n}", view) for end, n, view in self._pages(draft, slots, 0)]
        if self.kind == "swa":
            start = len(tokens) - self._window(tokens)
            window = cache.full_to_swa_index_mapping[slots[start:]]
            places += self._pages(cache.swa_kv_pool, window, start)
        if state is not None:
            states = self.requests.mamba_pool.mamba_cache
            for number, tensor in enumerate([states.temporal, *states.conv]):
                places.append((len(tokens), f"state {number}", tensor[:, int(state)]))
        for number, (end, name, place) in enumerate(places):
            place = place.view(torch.uint8)
            dim, parts = self._split_of(name, place, number < shared)
            shape = [sum(parts) if at == dim else size for at, size in enumerate(place.shape)]
            content = bytearray(
                shake_128(f"{tokens[:end]} {name}".encode()).digest(math.prod(shape))
            )
            whole = torch.frombuffer(content, dtype=torch.uint8).view(shape)
            if dim is not None:
                shares = [
                    part.chunk(min(self.ranks, part.shape[dim]), dim)
                    for part in whole.split(parts, dim)
                ]
                whole = torch.cat(
                    [each[self.rank * len(each) // self.ranks] for each in shares], dim
                )
            yield place, whole

    def _split_of(self, name, place, is_latent):
        """The dimension that the ranks share out, and the whole sizes of its parts."""
        if is_latent or self.kind in ("v4", "dsa"):
            return None, []
        if name.startswith("state"):
            return 1, [4] if name == "state 0" else CONV_PARTS
        return 0 if self.kind == "hnd" else 1, [HEADS["head_num"]]

    def _resolved_pages(self, cache, tokens, slots):
        """By the addresses that SGLang gives its own linkers."""
        group = linker_pool_assembler.resolve_hybrid_device_pool_group(
            kvcache=cache,
            page_size=self.page,
            params=self.params,
            components={ComponentType.FULL, ComponentType.SWA},
        )
        for entry in group.entries:
            is_window = entry.indices_from_pool == "swa"
            start = len(tokens) - self._window(tokens) if is_window else 0
            for at in range(start, len(tokens), self.page):
                page = slots[at : at + self.page]
                page = cache.full_to_swa_index_mapping[page] if is_window else page
                pieces = zip(*entry.get_page_buffer_meta(page), strict=True)
                for number, (address, size) in enumerate(pieces):
                    memory = (ctypes.c_uint8 * size).from_address(address)
                    view = torch.frombuffer(memory, dtype=torch.uint8)
                    yield at + self.page, f"{entry.name} {number}", view

    def _pages(self, pool, slots, start):
        """(tokens up to its end, name, view) for each page of each buffer."""
        if hasattr(pool, "k_buffer"):
            buffers = [*pool.k_buffer, *pool.v_buffer]
        else:
            buffers = [*pool.kv_buffer, *getattr(pool, "index_k_with_scale_buffer", ())]
        for at, (number, buffer) in itertools.product(
            range(0, len(slots), self.page), enumerate(buffers)
        ):
            first = int(slots[at])
            by_token = len(buffer) > pool.size
            view = buffer[first : first + self.page] if by_token else buffer[first // self.page]
            yield start + at + self.page, f"{number} of {len(buffers)}", view
