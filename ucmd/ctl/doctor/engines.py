"""Reads the counters for signs of an engine that gains nothing, and for why blocks miss."""

from collections.abc import Iterator

from ucmd.ctl.doctor.finding import Finding, Stats, ok, warning
from ucmd.ctl.names import is_ambiguous, title

CAUSES = {
    "never_stored": "never stored",
    "evicted": "evicted",
    "other_namespace": "stored under another namespace",
    "incomplete": "missing a group or shard",
    "damaged": "damaged",
    "too_slow": "too slow",
}
_FIXES = {
    "never_stored": "If prompts do repeat, make sure that they start alike, with no date or id in "
    "front, and that every engine hashes alike: the same salt, and no PYTHONHASHSEED in its keys.",
    "evicted": "Raise --dram, add --ssd or set a --quota. `ucmctl simulate` says what that buys.",
    "other_namespace": "Give the engines the same weights and settings. `ucmctl doctor` names the "
    "difference.",
    "incomplete": "Check that every rank attaches and stores. A hybrid model also misses between "
    "its checkpoints.",
    "damaged": "See which drive or store `ucmctl stats` blames, and check its hardware.",
    "too_slow": "See which drive or store has stalled, or raise --store-wait.",
}
_NOTABLE_SHARE = 0.05  # Of the blocks that were asked for.
_MOST_NAMED = 10


def check(stats: Stats) -> Iterator[Finding]:
    for client in stats["refused_clients"][:_MOST_NAMED]:
        yield Finding(
            "error",
            f"{client['name'] or 'An engine'} (pid {client['pid']}) gets only misses: "
            f"{client['reason']}.",
            f"Install ucmd {stats['daemon']['version']} in its environment, and restart it.",
        )
    if stats["clients"]:
        yield ok(f"Attached processes: {len(stats['clients'])}.")
    else:
        yield warning(
            "No engine is attached.",
            f"Turn on its ucmd shim, and give it UCM_SOCKET={stats['daemon']['socket']}.",
        )
    yield from idle_engines(stats)
    yield from _quotas(stats)
    traffic = stats["traffic"]
    for cause, blocks in traffic["missed_blocks"].items():
        if cause != "never_stored" and blocks > _NOTABLE_SHARE * traffic["requested_blocks"]:
            share = blocks / traffic["requested_blocks"]
            yield warning(
                f"{share:.0%} of the blocks asked for were {CAUSES[cause]}.", _FIXES[cause]
            )


def _quotas(stats: Stats) -> Iterator[Finding]:
    for name in stats["quotas"]:
        covered = [space for space in stats["namespaces"] if space["quota"] == name]
        if stats["namespaces"] and not covered:
            yield warning(
                f"The quota of {name!r} covers no model that is cached now.",
                "Unless that model has yet to start, give the quota a name from `ucmctl ls`.",
            )
        elif is_ambiguous(covered):
            yield warning(
                f"Several models share the quota of {name!r}: "
                f"{', '.join(map(title, covered[:_MOST_NAMED]))}.",
                "If each should have its own, give each quota a name that only one has.",
            )


def idle_engines(stats: Stats) -> list[Finding]:
    """An engine's scheduler looks up and its workers copy, so only a namespace shows the whole."""
    spaces, found = stats["namespaces"], []
    for space in spaces:
        name = title(space)
        found += [*_never_loads(name, space, space), *_never_stores(name, space)]
    if any(
        space["loaded_blocks"] for space in spaces
    ):  # One that works may hide one that does not.
        for client in stats["clients"]:
            lookups = client if client["lookups"] else stats["traffic"]
            found += _never_loads(f"{client['name']} (pid {client['pid']})", client, lookups)
    return found[:_MOST_NAMED]


def _never_loads(name: str, copies: Stats, lookups: Stats) -> Iterator[Finding]:
    # A prefill engine stores for a decoder, which may be on another host.
    if copies["loaded_blocks"] or copies["stored_blocks"] == copies["essential_blocks"]:
        return
    if not lookups["lookups"]:
        why = "it has made no lookup"
        fix = 'Unless it only prefills, let it load: in vLLM, "kv_role": "kv_both".'
    elif lookups is not copies:
        why = "it makes no lookups of its own"
        fix = "That is normal for a worker with no hits yet. Otherwise check its engine's role."
    elif lookups["hit_blocks"]:
        why = "its lookups do hit"
        fix = "Its own cache may serve those prompts. If not, see its log for failed loads."
    else:
        cause = max(lookups["missed_blocks"], key=lookups["missed_blocks"].get)
        why, fix = f"most blocks that it asks for were {CAUSES[cause]}", _FIXES[cause]
    yield warning(f"{name} stores but has never loaded: {why}.", fix)


def _never_stores(name: str, space: Stats) -> Iterator[Finding]:
    has_some = space["stored_blocks"] or space["entries"] or space["ssd_entries"]
    if space["lookups"] and not has_some:
        why = "its stores were declined" if space["declined_stores"] else "nothing has been offered"
        yield warning(
            f"{name} looks up but has never stored: {why}.",
            'Check that its role is "kv_both", that its workers reach the socket, that prompts '
            "fill a block, and that a block fits in --dram.",
        )
