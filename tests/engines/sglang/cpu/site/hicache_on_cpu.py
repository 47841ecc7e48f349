"""Stands in for the two things that HiCache needs of a GPU: pinned memory, and one copy kernel."""

import builtins
from types import SimpleNamespace

import torch


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


# HiCache imports the kernel only where there is a GPU, and otherwise finds it here.
builtins.transfer_kv_direct = transfer_kv_direct
torch.cuda.cudart = lambda: SimpleNamespace(
    cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0
)
