"""Lets SGLang be imported beside the CPU build of torch."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# torchvision's wheel has operators only for CUDA builds. This module would demand them.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")


class MissingKernel(type):
    def __getattr__(cls, name):
        return member(cls.__name__, name)

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"{cls.__name__} is not installed")


def member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MissingKernel(f"{owner}.{name}", (), {})


class MissingKernels:
    """SGLang's kernels can be imported, but not called. Its plain torch code runs instead."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel":
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: member(module.__name__, name)


sys.meta_path.append(MissingKernels())
if os.environ.get("HICACHE_ON_CPU"):
    import hicache_on_cpu  # noqa: F401
