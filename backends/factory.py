"""Builds a store from its configuration."""

from collections.abc import Callable

from ucmd.backends.ssd.store import SsdStore
from ucmd.backends.store import Store, StoreSpec

STORE_KINDS: dict[str, Callable[[StoreSpec], Store]] = {"ssd": SsdStore}


def open_store(spec: StoreSpec) -> Store:
    return STORE_KINDS[spec.kind](spec)
