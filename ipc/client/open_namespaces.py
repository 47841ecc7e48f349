"""Keeps open in the daemon the namespaces that a client can still use, and no others."""

import weakref
from collections import deque

from ucmd import _native
from ucmd.ipc.wire.attachment import Attachment

_LATEST = 4


class OpenNamespaces:
    def __init__(self) -> None:
        self._specs: dict[int, _native.NamespaceSpec] = {}
        # `stats` and `doctor` should still show what became of a cache that was used only once.
        self._latest: deque[_native.NamespaceSpec] = deque(maxlen=_LATEST)

    def add(self, user: object, spec: _native.NamespaceSpec, private: bool) -> None:
        """The namespace is in use until `user` is collected."""
        self._specs[id(user)] = spec
        weakref.finalize(user, self._specs.pop, id(user))
        if not private:
            self._latest.append(spec)

    def reopen(self, attachment: Attachment) -> None:
        """A restarted daemon soon drops a private namespace that no client has open."""
        for spec in list(self._specs.values()):
            attachment.session.open(spec)

    def close_unused(self, attachment: Attachment) -> None:
        """A transfer that outlives its namespace's users opens it again, until the next call."""
        if "close" in attachment.features:
            attachment.session.close_all_but([*self._specs.copy().values(), *self._latest.copy()])
