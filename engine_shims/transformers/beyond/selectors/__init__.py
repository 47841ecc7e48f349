"""The ways of choosing blocks for sparse attention."""

from ucmd.engine_shims.transformers.beyond.selectors.base import Selector
from ucmd.engine_shims.transformers.beyond.selectors.esa import ESA
from ucmd.engine_shims.transformers.beyond.selectors.gsa import GSA
from ucmd.engine_shims.transformers.beyond.selectors.kvstar import KVStar

__all__ = ["SELECTORS", "Selector"]

SELECTORS: dict[str, type[Selector]] = {"esa": ESA, "gsa": GSA, "kvstar": KVStar}
