"""Stores that several hosts share. The names here are all that a third party's store needs."""

from ucmd.backends.compression import scatter
from ucmd.backends.shared.store import Records, SharedStore

__all__ = ["Records", "SharedStore", "scatter"]
