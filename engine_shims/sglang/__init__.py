"""ucmd in SGLang: `UcmdLinker` for its Unified Radix Cache, and `UcmdStorage` for HiCache.

Every SGLang process imports this package for its plug-in, so it must work with any version.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("UcmdLinker", "UcmdStorage"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucmd.engine_shims.sglang import contract

    if name == "UcmdLinker":
        contract.check_for_linker()  # Before any import that it explains.
        from ucmd.engine_shims.sglang.linker import UcmdLinker

        return UcmdLinker
    contract.check_for_storage()
    from ucmd.engine_shims.sglang.storage import UcmdStorage

    return UcmdStorage
