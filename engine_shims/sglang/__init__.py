"""A linker for SGLang's Unified Radix Cache. `UcmdLinker` is named in SGLang's configuration."""

import ucmd.engine_shims.sglang.contract  # noqa: F401  Before any import that it explains.
from ucmd.engine_shims.sglang.linker import UcmdLinker

__all__ = ["UcmdLinker"]
