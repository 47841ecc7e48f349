"""Decides whether a shim can work with the engine that is installed."""

from collections.abc import Iterable, Sequence
from pkgutil import resolve_name

from ucmd.ipc.faults import log


class UnsupportedEngine(RuntimeError):
    """The engine's version or one of its settings rules the cache out. Raised at start-up."""


def check_engine(engine: str, version: str, tested: Sequence[str], contract: Iterable[str]) -> None:
    """Refuses an engine that lacks part of `contract`, and warns of any other untested version.

    `contract` names what the shim relies on, as `package.module:Class.member`. Call this before
    importing those names, so that the user sees the refusal rather than an ImportError.
    """
    working = " or ".join(tested) if len(tested) < 3 else f"{tested[0]} to {tested[-1]}"
    if missing := next((name for name in contract if not _exists(name)), None):
        raise UnsupportedEngine(
            f"ucmd cannot work with {engine} {version}, which has no {missing}; "
            f"install {engine} {working}"
        )
    if version.partition("+")[0] not in tested:  # After the plus comes the build, such as cu130.
        log.warning("ucmd is tested with %s %s, not with this %s", engine, working, version)


def _exists(name: str) -> bool:
    try:
        resolve_name(name)
    except ImportError:
        return False
    except AttributeError as error:
        # A dataclass's field with no default is not an attribute of the class.
        return error.name in getattr(error.obj, "__dataclass_fields__", ())
    return True
