"""Decides which namespace an engine that loads its weights from files is in."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from logging import Logger
from pathlib import Path
from typing import Any

from ucmd import BlockLayout, Namespace
from ucmd.engine_shims.common import hub
from ucmd.engine_shims.common.fingerprint import (
    FingerprintError,
    fingerprint_code,
    fingerprint_in_background,
    in_background,
)
from ucmd.engine_shims.common.parts import Parts
from ucmd.ipc.text import printable
from ucmd.ipc.wire.description import UNSPLIT_LABEL

START_UP_WAIT_SECONDS = 5.0

Shards = Mapping[str, Sequence[BlockLayout | None]]


class EngineIdentity:
    """An engine is in one of three states.

    While its files are being hashed it has no namespace, and its requests miss. It then shares
    one with every engine of the same files and parts. If it cannot be identified, or once its
    weights may have changed, it has a private one.

    `weights` are the fingerprints of its models, and `files` those of whatever else it has read.
    Ranks that have the same `secret` and make the same calls are in the same private namespace.
    """

    def __init__(
        self,
        *,
        kind: str,
        names: Sequence[str],
        parts: Parts,
        weights: Sequence[Future[str]],
        files: Mapping[str, Future[str]],
        started_at: float,
        secret: str,
        log: Logger,
    ) -> None:
        self._kind = kind
        self._names = names
        self._parts = parts
        self._weights = [unidentified(parts.unknown)] if parts.unknown else weights
        self._files = dict(files) | {
            name: fingerprint_in_background(path, unchanged_since=started_at)
            for name, path in parts.files.items()
        }
        self._secret = secret
        self._log = log
        self._changes = 0
        self._reloaded: Sequence[Future[str]] = ()
        self._namespace: Namespace | None = None
        self.disowned = False

    def set_layout(
        self,
        block_tokens: int,
        shards: Shards,
        windows: Sequence[int | None],
        packing: Mapping[str, str],
        unsplit: str = "",
    ) -> Namespace:
        """Call it first. Returns a private namespace, with which the layout can be checked.

        `unsplit` says why engines of other tensor-parallel sizes cannot share, if they cannot.
        """
        self._layout = block_tokens, shards, tuple(windows)
        for name, text in packing.items():
            self._parts.add_layout(f"packing of {name}", text)
        self._notes = {UNSPLIT_LABEL: unsplit} if unsplit else {}
        self._namespace = None
        return self._private()

    def wait_briefly(self) -> None:
        """Hashing is quick if this host has seen the files, and then no request need miss."""
        if wait(self._pending(), START_UP_WAIT_SECONDS).not_done:
            self._log.info(
                "ucmd is hashing the weights, once for this host; requests miss until then"
            )

    def namespace(self) -> Namespace | None:
        """The same object until the state changes."""
        if self._namespace is None:
            if self.disowned:
                self._namespace = self._private()
            elif all(each.done() for each in self._pending()):
                self._namespace = self._shared()
        return self._namespace

    def disown_weights(self) -> None:
        """The weights may have changed in memory. Each call gives a new private namespace."""
        self._changes += 1
        self.disowned, self._namespace = True, None

    def reload_weights(self, weights: Sequence[Future[str]]) -> None:
        """The engine has read all its weights again, and has no KV left from before that.

        It shares again only if the files are those that it started with. Others may lack some
        tensors, which would then keep their earlier values.
        """
        self._changes += 1
        self._reloaded, self.disowned, self._namespace = weights, False, None

    def _pending(self) -> list[Future[str]]:
        return [*self._weights, *self._reloaded, *self._files.values()]

    def _shared(self) -> Namespace:
        try:
            weights = [each.result() for each in self._weights]
            files = {name: each.result() for name, each in self._files.items()}
            if self._reloaded and [each.result() for each in self._reloaded] != weights:
                raise FingerprintError("the weights are no longer those that it started with")
        except FingerprintError as error:
            self._log.warning(
                "ucmd will share nothing with other engines: %s", printable(str(error))
            )
            self.disowned = bool(self._reloaded)
            return self._private()
        if self._reloaded:
            self._log.info("ucmd shares with other engines again: the weights are as at the start")
        # Code that came with the weights, or that was never downloaded, adds nothing.
        files = {name: text for name, text in files.items() if text and text not in weights}
        return self._named("+".join(weights), files)

    def _private(self) -> Namespace:
        """The daemon knows it by `@private:` and the secret, and keeps it in memory alone."""
        return self._named(f"private:{self._secret}.{self._changes}", {})

    def _named(self, weights: str, files: Mapping[str, str]) -> Namespace:
        return Namespace(
            f"{self._kind}@{weights}",
            *self._layout,
            facts={**self._parts.facts, **files},
            names=self._names,
            labels={**self._notes, **files, **self._parts.labels},
            layout_facts=dict(self._parts.layout_facts),
        )


def unidentified(reason: str) -> Future[str]:
    """Stands for the fingerprint of weights that cannot have one."""
    future: Future[str] = Future()
    future.set_exception(FingerprintError(reason))
    return future


def remote_code(
    model: str,
    config: Mapping[str, Any],
    own_revision: str | None,
    other_revision: str | None,
    started_at: float,
) -> dict[str, Future[str]]:
    """Fingerprints the code that `trust_remote_code` runs. A folder's own is with its weights."""
    revisions = {
        name or model: other_revision if name else own_revision
        for name in hub.code_repositories(config)
    }
    return {
        f"code of {name if name != model else 'the model'}": in_background(
            partial(fingerprint_code, name, revision, started_at)
        )
        for name, revision in revisions.items()
        if name != model or not Path(model).exists()
    }


def known_names(served: Iterable[str | None], model: str) -> list[str]:
    """What operators call a model: the names that it is served under, and then the hub's."""
    names = [*(name for name in served if name != model), hub.name_of(model) or model]
    return [name for name in dict.fromkeys(names) if name and "://" not in name]


def this_host() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()
