"""Asks a daemon what it calls a namespace."""

import json

from support.daemon import eventually
from ucmd import Client


def digest_in(daemon, namespace):
    def listed():
        for space in daemon.stats()["namespaces"]:
            parts = json.loads(space["description"])
            if (parts["model"], parts["facts"]) == (
                namespace.model,
                namespace.facts | namespace.layout_facts,
            ):
                return space["digest"]

    with Client(daemon.socket, required=True) as client:
        kv = client.open(namespace)  # The daemon forgets an empty namespace that nobody has open.
        kv.lookup([bytes(16)])
        return eventually(listed)
