"""A KV-cache daemon for LLM inference. The names here are the public Python interface."""

from ucmd.ipc.client.client import Client
from ucmd.ipc.client.keys import BlockHashes, block_hashes
from ucmd.ipc.client.kv_cache import KVCache, Match
from ucmd.ipc.client.layout import BlockLayout, block_layout
from ucmd.ipc.client.namespace import Namespace
from ucmd.ipc.client.request import Request
from ucmd.ipc.client.slices import Slice
from ucmd.ipc.client.transfer import Transfer
from ucmd.ipc.wire.control import DaemonUnavailable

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
