"""Views SGLang's device pools as the client's groups, with the page as dimension 0."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import resolve_hybrid_device_pool_group
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from ucmd import Slice
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.engine_shims.sglang.settings import refuse
from ucmd.engine_shims.sglang.splits import first_head

# Pools are recognised by their exact class: a subclass may keep state that these views leave out.
_COMPOSITES = (SWAKVPool, memory_pool.HybridLinearKVPool)
_LATENT = (memory_pool.MLATokenToKVPool, memory_pool.DSATokenToKVPool)
_HEAD_DIMS = {"nhd": 2, "paged_nhd": 2, "hnd": 1}  # By the layout of a page.


class Pool(NamedTuple):
    tensors: list[torch.Tensor]
    window: int | None  # In pages.
    page_slots: int  # How many of SGLang's indices make one block.
    replicated: bool  # Every tensor-parallel rank holds the same bytes.
    packing: str  # What the tensors' own dtypes and shapes do not tell.
    source: str = "kv"  # The name of the transfer whose slots it shares.
    translate: Callable[[torch.Tensor], torch.Tensor] | None = None
    head_dim: int | None = None  # Of every tensor, if the ranks are known to split it there.
    conv: tuple[int, list[int]] | None = None  # A state's dimension, and its parts' whole sizes.
    layers: list[int] | None = None  # Of each tensor, if SGLang waits for it layer by layer.

    def slices(self, name: str, rank: int, ranks: int) -> list[Slice] | None:
        """None if its split is not known."""
        named = [(f"{name}, {self.packing}, tensor {n}", t) for n, t in enumerate(self.tensors)]
        if self.replicated:
            return [Slice(*each) for each in named]
        if (dim := self.head_dim) is None:
            return None
        if self.conv is None:
            heads = self.tensors[0].shape[dim]
            start = rank * heads if "draft" in name else first_head(heads, rank, ranks)
            return [Slice(*each, dim, start) for each in named]
        (state, conv), (conv_dim, sizes) = named, self.conv
        if any(size % ranks for size in sizes) or sum(sizes) != ranks * conv[1].shape[conv_dim]:
            return None
        parts = conv[1].split([size // ranks for size in sizes], conv_dim)  # type: ignore[no-untyped-call]
        return [
            Slice(*state, dim, rank * state[1].shape[dim]),
            *(
                Slice(f"{conv[0]}, part {n}", part, conv_dim, rank * part.shape[conv_dim])
                for n, part in enumerate(parts)
            ),
        ]

    def block_ids(self, indices: torch.Tensor) -> list[int]:
        indices = self.translate(indices) if self.translate else indices
        pages = indices.cpu().numpy().reshape(-1, self.page_slots)
        ids, offsets = divmod(pages, self.page_slots)
        if (ids != ids[:, :1]).any() or (offsets != range(self.page_slots)).any():
            raise ValueError(f"SGLang's slots are not whole pages of {self.page_slots}")
        return list(ids[:, 0].tolist())


def pools_of(params: Any, components: Collection[Any]) -> dict[str, Pool]:
    """The pools that the tree keeps prefixes in. SGLang's resolver lacks the commonest kinds."""
    kinds = {component.name for component in components}
    if unknown := sorted(kinds - {"FULL", "SWA", "MAMBA"}):
        refuse(f"the cache component {unknown[0]}")
    try:
        return _common_pools(params, kinds)
    except UnsupportedEngine as refusal:
        try:
            return _resolved_pools(params, components)
        except (ValueError, NotImplementedError, AssertionError) as error:
            raise refusal from error


def _common_pools(params: Any, kinds: Collection[str]) -> dict[str, Pool]:
    allocator, page = params.token_to_kv_pool_allocator, params.page_size
    cache = allocator.get_kvcache()
    if ("SWA" in kinds) != (type(cache) is SWAKVPool):
        refuse(f"{type(cache).__name__} with the components {' and '.join(sorted(kinds))}")
    full = cache.full_kv_pool if type(cache) in _COMPOSITES else cache
    pools = {"kv": _attention(full, page, None)}
    if "SWA" in kinds:
        pools["swa"] = _attention(cache.swa_kv_pool, page, _window(params))._replace(source="swa")
    if "MAMBA" in kinds:
        pools["mamba"] = _recurrent(allocator.state)
    if params.mtp_draft_mamba_pools or ("SWA" in kinds and params.mtp_draft_device_pools):
        refuse("a draft model with windows or recurrent layers", "drop --speculative-algorithm")
    drafts = [*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools]
    pools |= {f"draft {n + 1}": _attention(draft, page, None) for n, draft in enumerate(drafts)}
    if "MAMBA" not in kinds and not drafts:
        pools = {name: _with_layers(pool, cache) for name, pool in pools.items()}
    return {name: pool for name, pool in pools.items() if pool.tensors}


def _with_layers(pool: Pool, cache: Any) -> Pool:
    layers = list(range(cache.layer_num))
    if type(cache) is SWAKVPool:
        ours = [
            (at, layer)
            for layer, (at, slides) in cache.layers_mapping.items()
            if slides == bool(pool.window)
        ]
        layers = [layer for _, layer in sorted(ours)]
    # A latent pool's further tensors are its indexers', which are loaded first.
    rest = [0] * (len(pool.tensors) - len(layers)) if pool.replicated else layers
    return pool._replace(layers=layers + rest) if len(layers + rest) == len(pool.tensors) else pool


def _resolved_pools(params: Any, components: Collection[Any]) -> dict[str, Pool]:
    cache = params.token_to_kv_pool_allocator.get_kvcache()
    group = resolve_hybrid_device_pool_group(
        kvcache=cache, page_size=params.page_size, params=params, components=set(components)
    )
    pools = {}
    for entry in group.entries:
        source, is_draft = str(entry.indices_from_pool), "draft" in str(entry.name)
        tensors = entry.kv_buffer
        if entry._row_span > 1:
            tensors = [_paged(buffer, entry.page_size) for buffer in tensors]
        pages = min(map(len, tensors))
        # SGLang looks for its own names among a linker's pools, and loads "draft" layer by layer.
        pools[f"{entry.name} 1" if is_draft else str(entry.name)] = Pool(
            [tensor[:pages] for tensor in tensors],
            None if source == "kv" else 1 if source == "mamba" else _window(params),
            entry.page_size,
            entry.tp_replicated or (group.rank_replicated and not is_draft),
            f"{type(cache).__name__} {getattr(entry.device_pool, 'dtype', None)}",
            source,
            entry.translate_indices,
        )
    return pools


def _window(params: Any) -> int:
    (tokens,) = (slot.window for slot in params.tree_slots if slot.component == "SWA")
    return int(-(-tokens // params.page_size))


def _attention(pool: Any, page: int, window: int | None) -> Pool:
    latent = type(pool) in _LATENT
    if not latent and type(pool) is not memory_pool.MHATokenToKVPool:
        refuse(f"the KV pool {type(pool).__name__}")
    if pool.page_size != page:
        refuse(f"a pool with pages of {pool.page_size} under a tree with pages of {page}")
    main, *indexers = (info.buffer_info for info in pool.get_device_pool_infos())
    if main.scales is not None or getattr(pool, "is_quantized_kv_cache", False):
        refuse("a KV cache with scales, such as FP4", "use another --kv-cache-dtype")
    if latent:
        tensors, packing = [_paged(buffer, page) for buffer in main.buffers], "latent"
    else:
        tensors, packing = [*main.buffers.k, *main.buffers.v], main.buffers.layout.value
        if main.buffers.layout is KVBufferLayout.NHD:  # The others have a row for each page.
            tensors = [_paged(buffer, page) for buffer in tensors]
    for indexer in indexers:
        if indexer.compress_ratio != 1:
            refuse("a sparse-attention indexer that pools its keys")
        tensors += indexer.page_views()
        packing += f" {indexer.key_layout.value}"
    pages = min((len(tensor) for tensor in tensors), default=0)
    dim = _HEAD_DIMS.get(packing)
    if dim and any(tensor.ndim != 4 or tensor.shape[dim] != pool.head_num for tensor in tensors):
        dim = None
    tensors = [tensor[:pages] for tensor in tensors]
    return Pool(tensors, window, page, latent, f"{pool.dtype} {packing}", head_dim=dim)


def _paged(slots: torch.Tensor, page: int) -> torch.Tensor:
    pages = len(slots) // page
    return slots[: pages * page].view(pages, page, *slots.shape[1:])


def _recurrent(state: Any) -> Pool:
    if type(state.pool) is not memory_pool.MambaPool:
        refuse(f"the state pool {type(state.pool).__name__}")
    if state.short_conv_pool.enabled or state.ngram_pool.enabled:
        refuse("a model with side states beside its Mamba state")
    (info,) = (info.buffer_info for info in state.pool.get_device_pool_infos())
    by_layer = (info.temporal, *info.conv)  # A model with only convolutions has an empty first.
    pool = Pool([t.transpose(0, 1) for t in by_layer if t.numel()], 1, 1, False, "state", "mamba")
    parts, axis = state.pool.conv_shard_groups, state.pool.conv_slice_axis
    if not parts or axis is None or not len(by_layer) == len(pool.tensors) == 2:
        return pool
    return pool._replace(head_dim=2, conv=(2 + axis, list(parts)))
