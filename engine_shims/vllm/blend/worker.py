"""A worker's part: blends one request at a time, a pass or so after each of vLLM's own.

Ranks of a tensor-parallel model must make the same passes in the same order. So whatever depends on
one rank's timing or memory is first agreed among them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp, all_reduce
from vllm.distributed import get_tp_group

from ucmd import Client, KVCache, Namespace, Transfer, block_layout
from ucmd.engine_shims.common.blend import CONTENTS, Blending
from ucmd.engine_shims.common.layer_kv import tokens_of
from ucmd.engine_shims.vllm.blend.model import Unblendable, VllmModel
from ucmd.engine_shims.vllm.messages import Blend
from ucmd.engine_shims.vllm.settings import log
from ucmd.ipc.text import printable

Work = Generator[int, None, None]  # Yields the tokens of each pass, or 0 to wait for the next step.


class _Job(NamedTuple):
    order: Blend
    namespace: Namespace
    work: Work


class BlendWorker:
    """`is_current` says whether the weights are still those of a namespace."""

    def __init__(
        self,
        config: Any,
        layers: Collection[str],
        models: Sequence[Any],
        client: Client,
        shard: str,
        is_current: Callable[[Blend, Namespace], bool],
        counts: Counter[str],
    ) -> None:
        self._client, self._shard, self._is_current = client, shard, is_current
        self._counts = counts
        self._step_tokens: int = config.scheduler_config.max_num_batched_tokens
        self._stores: bool = config.kv_transfer_config.is_kv_producer
        self._jobs: dict[str, _Job] = {}
        self._ended: dict[str, bool] = {}  # Whether each succeeded.
        self.obstacle = ""
        try:
            self._model = VllmModel(config, layers, models)
            if not _on_all_ranks(self._model.rotates):
                raise Unblendable("the model does not rotate every layer's keys as Llama does")
        except Exception as error:
            self.obstacle = _reason(error)

    @torch.inference_mode()
    def advance(self, orders: Sequence[Blend], namespace: Namespace) -> None:
        """Works until it must wait, or has computed as many tokens as a step of vLLM's may."""
        for order in orders:
            self._jobs[order.request_id] = _Job(order, namespace, self._blend(order, namespace))
        budget = self._step_tokens
        while self._jobs and budget > 0:
            request_id, job = next(iter(self._jobs.items()))
            try:
                budget -= next(job.work) or budget
            except StopIteration:
                self._end(request_id, self._is_current(job.order, job.namespace))
            except Exception as error:
                log.warning_once(
                    "ucmd computes a request exactly, and does not blend it: %s", _reason(error)
                )
                self._end(request_id, False)

    def take_ended(self, finished_requests: Collection[str]) -> tuple[set[str], set[str]]:
        """Returns the blends that have ended, each just once, and those of them that failed."""
        for request_id in self._jobs.keys() & finished_requests:
            self._end(request_id, False)
        ended, self._ended = self._ended, {}
        return set(ended), {request_id for request_id in ended if not ended[request_id]}

    def cancel_all(self) -> None:
        for request_id in list(self._jobs):
            self._end(request_id, False)

    def _end(self, request_id: str, succeeded: bool) -> None:
        self._jobs.pop(request_id).work.close()
        self._ended[request_id] = succeeded

    def _blend(self, order: Blend, namespace: Namespace) -> Work:
        passages, model, block = order.passages, self._model, namespace.block_tokens
        model.adapter = passages.adapter[0] if passages.adapter else 0
        blending = self._allocate(order, block)
        cache = self._open(namespace, blending)
        keys = [passage.keys for passage in blending.passages]
        while not _on_all_ranks(sum(cache.fetch(each, wait=False) for each in keys) == len(keys)):
            yield 0
        loaded = yield from _counts_of(blending.load(cache))
        yield from blending.compute_missing(loaded)
        reused = blending.tokens_in(loaded)
        if reused < len(passages.ids) and self._stores and order.stores:
            current = self._is_current(order, namespace)
            stores = blending.store(cache, loaded, order.task, order.salt) if current else []
            yield from _waiting_for(stores)
        start, end = order.start * block, (order.start + len(order.block_ids)) * block
        yield from blending.blend(end, passages.recompute, over_ranks=_over_ranks)
        model.write([kv[start:end] for kv in blending.layers], tokens_of(order.block_ids, block))
        self._counts.update(blended_tokens=len(passages.ids), reused_passage_tokens=reused)

    def _allocate(self, order: Blend, block: int) -> Blending:
        """vLLM has sized its pool without this, so it leaves half of a GPU's free memory."""
        passages, sample, layers = order.passages, self._model.sample, self._model.layer_count
        needed = layers * sample.nbytes * (len(passages.ids) + block * len(passages.lengths))
        if not _on_all_ranks(sample.keys.is_cpu or needed <= _free_bytes(sample.keys.device) // 2):
            raise Unblendable("its passages need too much memory; lower --gpu-memory-utilization")
        prompt = torch.tensor(passages.ids), passages.lengths
        return Blending(
            self._model, sample, layers, *prompt, block, passages.salt, self._step_tokens
        )

    def _open(self, exact: Namespace, blending: Blending) -> KVCache:
        tensors = [each for kv in blending.layers for each in kv.blocks(exact.block_tokens)]
        namespace = replace(
            exact,
            shards=dict.fromkeys(exact.shards, (block_layout(tensors),)),
            facts={**exact.facts, "contents": CONTENTS},
            labels={"contents": CONTENTS, **exact.labels},
        )
        # A private namespace lasts only while it is open, and the tensors must not.
        self._kept_open = self._client.open(namespace)
        return self._client.open(namespace, tensors, self._shard)


def _counts_of(transfers: Sequence[Transfer]) -> Generator[int, None, list[int]]:
    """The blocks that each transfer has moved on every rank."""
    yield from _waiting_for(transfers)
    counts = torch.tensor([transfer.wait() for transfer in transfers])
    return list(_over_ranks(counts, ReduceOp.MIN).tolist())


def _waiting_for(transfers: Sequence[Transfer]) -> Iterator[int]:
    try:
        while not _on_all_ranks(all(transfer.done() for transfer in transfers)):
            yield 0
    finally:
        for transfer in transfers:  # They use only the blend's own tensors, which they keep alive.
            transfer.cancel()


def _on_all_ranks(condition: bool) -> bool:
    return bool(_over_ranks(torch.tensor([int(condition)]), ReduceOp.MIN))


def _over_ranks(values: Tensor, operation: Any = ReduceOp.SUM) -> Tensor:
    if (group := get_tp_group()).world_size > 1:
        all_reduce(values, operation, group.cpu_group)
    return values


def _free_bytes(device: torch.device) -> int:
    """With what torch has taken from the driver, and is not using."""
    module = torch.get_device_module(device)
    spare = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + spare)


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, Unblendable) else f"its model raised {error!r}"
    return printable(text[:300])
