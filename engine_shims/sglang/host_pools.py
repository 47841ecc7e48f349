"""Views HiCache's host pools as tensors of bytes, with the page as dimension 0."""

import ctypes
import os
from typing import Any

import numpy as np
import torch

from ucmd.engine_shims.sglang.settings import refuse


def page_views(pool: Any) -> list[Any]:
    """One array for each piece of a page. The pool must outlive them.

    Every pool says where a page's pieces are, whatever its layout. Three pages show the strides.
    """
    if type(pool).__name__ == "LogicalHostPool":
        return []  # It only numbers the pages of the other pools.
    size = int(pool.page_size)
    pages = int(pool.size) // size
    first, second, last = (
        np.array(pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size)))
        for page in (0, 1, pages - 1)
    )
    (addresses, lengths), strides = first, second[0] - first[0]
    if (last != [addresses + strides * (pages - 1), lengths]).any():
        refuse(f"the host pool {type(pool).__name__}", "use another --hicache-mem-layout")
    return [
        np.lib.stride_tricks.as_strided(
            np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(address)),
            (pages, length),
            (stride, 1),
        )
        for address, length, stride in np.stack([addresses, lengths, strides], 1).tolist()
        if length
    ]


def contents_of(pool: Any) -> str:
    """What gives one layer's bytes their meaning."""
    device = getattr(pool, "device_pool", None)
    return f"{type(pool).__name__} {getattr(pool, 'dtype', None)} {getattr(device, 'dtype', None)}"


def packing_of(pool: Any) -> str:
    """That, and which layers a page has and in what order."""
    facts = [getattr(pool, name, None) for name in ("layout", "start_layer", "layer_num")]
    return f"{contents_of(pool)} {facts} {os.environ.get('SGLANG_PP_LAYER_PARTITION')}"
