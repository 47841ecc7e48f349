"""A KV-cache daemon for LLM inference. The names here are the public Python interface."""

from ucmd.ipc.client import Client
from ucmd.ipc.control import DaemonUnavailable
from ucmd.ipc.keys import BlockHashes, block_hashes
from ucmd.ipc.kv_cache import KVCache, Match
from ucmd.ipc.layout import BlockLayout, block_layout
from ucmd.ipc.namespace import Namespace
from ucmd.ipc.request import Request
from ucmd.ipc.slices import Slice
from ucmd.ipc.transfer import Transfer

__all__ = [
    "BlockHashes",
    "BlockLayout",
    "Client",
    "DaemonUnavailable",
    "KVCache",
    "Match",
    "Namespace",
    "Request",
    "Slice",
    "Transfer",
    "block_hashes",
    "block_layout",
]
