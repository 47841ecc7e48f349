"""Draws the daemon's statistics as tables."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from ucmd.ctl.doctor.engines import CAUSES, idle_engines
from ucmd.ctl.names import SHORTEST_DIGEST, title
from ucmd.ipc.text import format_size, printable

_MAX_NAME_CHARACTERS = 256
_PIPE_COLUMNS = 1000


def new_console(stderr: bool = False) -> Console:
    """In a pipe no name is folded, so that grep finds it."""
    console = Console(stderr=stderr)
    return console if console.is_terminal else Console(stderr=stderr, width=_PIPE_COLUMNS)


def render(stats: dict[str, Any], earlier: dict[str, Any] | None = None) -> Group:
    """With an `earlier` reading, it has the rates since then too."""
    daemon, traffic, ssd = stats["daemon"], stats["traffic"], stats["ssd"]
    uptime = timedelta(seconds=int(daemon["uptime_seconds"]))
    serving = [pool for pool in stats["hbm"] if pool["state"] == "serving"]
    parts: list[Text | Table] = [
        _text(f"ucmd {daemon['version']} on {daemon['socket']}, pid {daemon['pid']}, up {uptime}"),
        _text(
            f"{traffic['lookups']:,} lookups hit {_hit_ratio(traffic)} of their blocks, "
            f"and loads saved {traffic['saved_tokens']:,} tokens"
        ),
        *_rate_lines(stats, earlier),
        *_handoffs(traffic),
        *_engine_blocks(traffic),
        *_misses(traffic),
        _text(
            f"Loaded {format_size(traffic['loaded_bytes'])}, "
            f"stored {format_size(traffic['stored_bytes'])}, "
            f"declined {traffic['declined_stores']:,} stores"
        ),
        *_latencies(stats["latency"]),
        _table(
            ("Tier", "Used", "Capacity", "Full", "Blocks", "Loaded", "Evicted", "Held"),
            [
                *(_tier_row(f"HBM {pool['gpu']}", pool) for pool in serving),
                _tier_row("DRAM" if stats["dram"]["locked"] else "DRAM (unlocked)", stats["dram"]),
                *([_tier_row("SSD", ssd)] if ssd["drives"] else []),
            ],
        ),
        *(
            _text(f"HBM {pool['gpu']}: {pool['error'] or pool['state']}")
            for pool in stats["hbm"]
            if pool not in serving
        ),
    ]
    if ssd["drives"]:
        headers: tuple[str, ...] = ("Drive", "State", "Used", "Read", "Written", "Damaged")
        parts.append(_table(headers, map(_drive_row, ssd["drives"])))
        parts += (_text(f"{d['directory']}: {d['error']}") for d in ssd["drives"] if d["error"])
    if stats["stores"]:
        headers = ("Store", "State", "Read", "Written", "Unsent", "Damaged")
        parts.append(_table(headers, map(_store_row, stats["stores"])))
        parts += (_text(f"{s['url']}: {s['error']}") for s in stats["stores"] if s["error"])
    if stats["namespaces"]:
        parts.append(namespace_table(stats["namespaces"]))
    parts += unlisted_lines(stats["unlisted_namespaces"])
    parts += (_quota_line(name, stats) for name in stats["quotas"])
    parts += _limits(stats)
    if stats["clients"]:
        headers = ("Client", "PID", "Lookups", "Hit", "Loaded", "Stored", "Held")
        parts.append(_table(headers, map(_client_row, stats["clients"])))
    else:
        parts.append(_text("No client is attached."))
    parts += (_text(f"{each.text} {each.fix}") for each in idle_engines(stats))
    return Group(*parts)


def rates(stats: dict[str, Any], earlier: dict[str, Any] | None) -> dict[str, float] | None:
    """Of each counter, for a second. None unless both readings are of one daemon."""
    if earlier is None or "error" in earlier or earlier["daemon"]["pid"] != stats["daemon"]["pid"]:
        return None
    seconds = stats["daemon"]["uptime_seconds"] - earlier["daemon"]["uptime_seconds"]
    now, before = (
        {
            **{name: value for name, value in each["traffic"].items() if isinstance(value, int)},
            "evicted_blocks": each["dram"]["evicted_blocks"],
        }
        for each in (stats, earlier)
    )
    changes = {name: value - before[name] for name, value in now.items()}
    if seconds <= 0 or min(changes.values()) < 0:
        return None
    return {name: change / seconds for name, change in changes.items()}


def _rate_lines(stats: dict[str, Any], earlier: dict[str, Any] | None) -> list[Text]:
    if not (rate := rates(stats, earlier)):
        return []
    line = (
        f"Now: {rate['lookups']:,.1f} lookups/s hit {_hit_ratio(rate)}, saving "
        f"{rate['saved_tokens']:,.0f} tokens/s; "
        f"loading {format_size(int(rate['loaded_bytes']))}/s, "
        f"storing {format_size(int(rate['stored_bytes']))}/s, "
        f"evicting {rate['evicted_blocks']:,.0f} blocks/s"
    )
    return [_text(line)]


def _handoffs(traffic: dict[str, Any]) -> list[Text]:
    count = traffic["handoffs"]
    return [_text(f"{count:,} hand-offs from prefill engines, which are no hits")] if count else []


def _limits(stats: dict[str, Any]) -> Iterator[Text]:
    pins, dram = stats["pins"], stats["dram"]
    if pins["count"]:
        sizes = format_size(pins["bytes"]), format_size(pins["limit_bytes"])
        yield _text(f"{pins['count']:,} pins keep {sizes[0]}, of at most {sizes[1]}")
    if age := stats["max_age_seconds"]:
        yield _text(f"Blocks are erased within {timedelta(seconds=round(age))}")
    if (extra := dram["allocated_bytes"] - dram["capacity_bytes"]) > 0:
        yield _text(f"{format_size(extra)} goes back to the host once its last copy has ended")


def pin_table(pins: list[dict[str, Any]]) -> Table:
    rows = (
        (
            pin["model"][:_MAX_NAME_CHARACTERS],
            pin["id"],
            f"{pin['blocks']:,}",
            format_size(pin["bytes"]),
            str(timedelta(seconds=round(pin["seconds_left"]))),
        )
        for pin in pins
    )
    return _table(("Model", "Pin", "Blocks", "Size", "Ends in"), rows)


def _engine_blocks(traffic: dict[str, Any]) -> list[Text]:
    blocks = traffic["engine_blocks"]
    return [_text(f"Engines had {blocks:,} more blocks in their own caches")] if blocks else []


def _misses(traffic: dict[str, Any]) -> list[Text]:
    shares = [
        f"{_percent(blocks, traffic['requested_blocks'])} {CAUSES[cause]}"
        for cause, blocks in traffic["missed_blocks"].items()
        if blocks
    ]
    return [_text(f"Missed: {', '.join(shares)}")] if shares else []


def _latencies(latency: dict[str, Any]) -> list[Text]:
    times = [
        f"{name} {1e3 * each['p50_seconds']:.3g}/{1e3 * each['p99_seconds']:.3g}"
        for name, each in latency.items()
        if each["count"]
    ]
    return [_text(f"Latency in ms, p50/p99: {', '.join(times)}")] if times else []


def _quota_line(name: str, stats: dict[str, Any]) -> Text:
    share = stats["quotas"][name]
    covered = [title(space) for space in stats["namespaces"] if space["quota"] == name]
    line, used = f"Quota {name}:{100 * share:g}% covers", stats["quota_bytes"][name]
    if not (covered or used):
        if stats["namespaces"] and not stats["unlisted_namespaces"]["count"]:
            return _text(f"Warning: {line} nothing yet; `ucmctl ls` has the models' names")
        return _text(f"{line} nothing yet")
    sizes = map(format_size, (used, int(share * stats["dram"]["capacity_bytes"])))
    return _text(f"{line} {', '.join(covered) or 'small models'}: {' of '.join(sizes)} in DRAM")


def namespace_table(namespaces: list[dict[str, Any]]) -> Table:
    headers = ("Model", "Namespace", "In DRAM", "On SSD", "Hit blocks", "Clients")
    return _table(headers, map(_namespace_row, namespaces))


def unlisted_lines(unlisted: dict[str, int]) -> list[Text]:
    line = (
        f"{unlisted['count']:,} more namespaces have {format_size(unlisted['payload_bytes'])} in "
        f"DRAM and {format_size(unlisted['ssd_payload_bytes'])} on SSD. "
        "`ucmctl ls --all` lists them."
    )
    return [_text(line)] if unlisted["count"] else []


def _drive_row(drive: dict[str, Any]) -> tuple[str, ...]:
    sizes = (format_size(drive[f"{name}_bytes"]) for name in ("used", "read", "written"))
    return drive["directory"], drive["state"], *sizes, f"{drive['damaged_entries']:,}"


def _store_row(store: dict[str, Any]) -> tuple[str, ...]:
    sizes = (format_size(store[f"{name}_bytes"]) for name in ("read", "written"))
    counts = (f"{store[name]:,}" for name in ("unsent_blocks", "damaged_entries"))
    return store["url"], store["state"], *sizes, *counts


def _tier_row(name: str, tier: dict[str, Any]) -> tuple[str, ...]:
    return (
        name,
        format_size(tier["used_bytes"]),
        format_size(tier["capacity_bytes"]),
        _percent(tier["used_bytes"], tier["capacity_bytes"]),
        f"{tier['blocks']:,}",
        f"{tier['loaded_blocks']:,}",
        f"{tier['evicted_blocks']:,}",
        format_size(tier["held_bytes"]),
    )


def _namespace_row(space: dict[str, Any]) -> tuple[str | Text, ...]:
    """Each name has a line, and the model, which identifies the weights, has the last."""
    lines = [_text(name[:_MAX_NAME_CHARACTERS]) for name in (*space["names"], space["model"])]
    if space["names"]:
        lines[-1].stylize("dim")
    return (
        Text("\n").join(lines),
        space["digest"][:SHORTEST_DIGEST],
        format_size(space["payload_bytes"]),
        format_size(space["ssd_payload_bytes"]),
        f"{space['hit_blocks']:,}",
        str(space["clients"]),
    )


def _client_row(client: dict[str, Any]) -> tuple[str, ...]:
    return (
        client["name"] or "?",
        str(client["pid"] or "?"),
        f"{client['lookups']:,}",
        _hit_ratio(client),
        format_size(client["loaded_bytes"]),
        format_size(client["stored_bytes"]),
        format_size(client["held_bytes"]),
    )


def _hit_ratio(traffic: dict[str, Any]) -> str:
    return _percent(traffic["hit_blocks"], traffic["requested_blocks"])


def _percent(part: int, whole: int) -> str:
    return f"{part / whole if whole else 0:.1%}"


def _text(text: str) -> Text:
    """Never markup, and never an escape code."""
    return Text(printable(text))


def _table(headers: tuple[str, ...], rows: Iterable[tuple[str | Text, ...]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(headers[0], overflow="fold")
    for header in headers[1:]:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(_text(cell) if isinstance(cell, str) else cell for cell in row))
    return table
