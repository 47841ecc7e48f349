"""`ucmctl ls`, `ucmctl flush` and `ucmctl purge`."""

import codecs
import json
import os
import sys
from typing import Annotated

import typer
from rich.console import Console

from ucmd.ctl import names
from ucmd.ctl.confirmation import YesFlag, confirm_removal
from ucmd.ctl.stats_view import namespace_table, new_console, unlisted_lines
from ucmd.ctl.status import JsonFlag, SocketOption
from ucmd.ipc.client.keys import salt_digest
from ucmd.ipc.text import format_size, printable
from ucmd.ipc.wire import control

_SILENCE_SECONDS = 30.0
_MOST_SALTS = 256
_DIGESTS_PER_REQUEST = control.MAX_REQUEST_BYTES // 20


def ls(
    everything: Annotated[bool, typer.Option("--all", help="List the small ones too.")] = False,
    as_json: JsonFlag = False,
    socket: SocketOption = None,
) -> None:
    """List the namespaces, with their sizes and hits."""
    if as_json:
        print(json.dumps(_all_namespaces(socket, brief=False), indent=2))
        return
    stats = control.ask(socket, "stats")
    unlisted = stats["unlisted_namespaces"]
    spaces = _all_namespaces(socket) if everything and unlisted["count"] else stats["namespaces"]
    console = new_console()
    console.print(namespace_table(spaces) if spaces else "The cache is empty.")
    if not everything:
        for line in unlisted_lines(unlisted):
            console.print(line)


def _all_namespaces(socket: str | None, brief: bool = True) -> list[names.Space]:
    control.ask(socket, "ping")
    return list(control.ask(socket, "namespaces", _SILENCE_SECONDS, brief=brief)["namespaces"])


def flush(socket: SocketOption = None) -> None:
    """Return once the SSD and the shared stores have what DRAM holds now."""
    control.ask(socket, "ping")
    reply = ask_at_length(socket, "flush", "Flushing")
    ssd = reply["ssd"]
    for store in reply["stores"]:
        print(printable(f"{store['url']} has been sent what DRAM holds."))
    if not ssd["drives"]:
        if not reply["stores"]:
            print("There is no SSD tier or shared store, so there is nothing to flush.")
        return
    print(f"The SSD tier has {ssd['blocks']:,} blocks, in {format_size(ssd['used_bytes'])}.")
    for drive in ssd["drives"]:
        if drive["state"] != "serving":
            print(
                printable(f"{drive['directory']} took no more: {drive['error'] or drive['state']}")
            )


def purge(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="A name, a model or a namespace from `ls`."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Purge every model.")] = False,
    all_matches: Annotated[
        bool, typer.Option("--all-matches", help="Let a name stand for several models.")
    ] = False,
    erase_only: Annotated[
        bool, typer.Option("--erase-only", help="Only overwrite what removed blocks left behind.")
    ] = False,
    salt: Annotated[
        list[str] | None,
        typer.Option(help="Purge one user's blocks, in every model. With -, read a salt a line."),
    ] = None,
    yes: YesFlag = False,
    socket: SocketOption = None,
) -> None:
    """Erase models' or users' blocks, or all, from memory, the drives and the shared stores."""
    if everything + bool(models) + erase_only + bool(salt) != 1:
        raise ValueError("name a model to purge, or pass --all or else --erase-only or --salt")
    salts = _salt_digests(salt) if salt else []
    stats = control.ask(socket, "stats")
    spaces = _all_namespaces(socket) if models else []
    named = (space for name in models or () for space in _meant_by(name, spaces, all_matches))
    families = {space["family"] for space in named}  # Their namespaces have the same blocks.
    chosen = {bytes.fromhex(each["digest"]): each for each in spaces if each["family"] in families}
    losses = [_holdings(names.title(space), [space], stats) for space in chosen.values()]
    if everything:
        spaces = [*stats["namespaces"], stats["unlisted_namespaces"]]
        losses.append(_holdings("every model", spaces, stats))
    if salts:
        losses.append(
            f"every block of {len(salts)} {'salts' if salts[1:] else 'salt'}, from every tier and "
            "store, and any that ucmd 0.1 stored, since those could be anyone's"
        )
    confirm_removal(losses, yes)
    if salts:
        purged = ask_at_length(socket, "purge", "Erasing", namespaces=[], salts=salts)
    else:
        purged = _purge_in_parts(socket, None if everything else list(chosen))
    for space in chosen.values():
        others = f", also called {', '.join(space['names'][1:])}" if space["names"][1:] else ""
        print(printable(f"Purged {names.title(space)}{others}."))
    print(
        f"Purged {purged['dram_blocks']:,} blocks from DRAM and {purged['ssd_blocks']:,} from SSD."
    )
    for url, listed in () if erase_only else purged["stores"].items():
        scope = (
            "Purged their records from {}."
            if listed
            else "{} cannot list its records, so it lost only those of blocks that this host had."
        )
        print(printable(scope.format(url)))
    if stats["stores"]:
        print("Other hosts can write these blocks to a store again, so purge each of them.")
    print("Engines' own caches can save these blocks again. To stop that, restart them first.")
    if purged["missed"]:
        raise OSError(
            "; ".join(f"{name} was not purged: {why}" for name, why in purged["missed"].items())
        )


def _salt_digests(salts: list[str]) -> list[int]:
    """The daemon gets only these. An empty salt is most often a shell variable that is not set."""
    texts = [os.fsencode(salt) for salt in salts if salt != "-"]
    if "-" in salts:
        lines = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8).splitlines()
        texts += list(filter(None, lines)) or [b""]
    if not all(texts):
        raise ValueError("--salt is empty")
    if len(texts) > _MOST_SALTS:
        raise ValueError(f"a purge takes {_MOST_SALTS} salts at most, not {len(texts):,}")
    return list(set(map(salt_digest, texts)))


def _holdings(name: str, spaces: list[names.Space], stats: control.Message) -> str:
    dram, ssd = (sum(s[key] for s in spaces) for key in ("payload_bytes", "ssd_payload_bytes"))
    stores = ", and what the shared stores have" if stats["stores"] else ""
    return f"the blocks of {name}: {format_size(dram)} in DRAM, {format_size(ssd)} on SSD{stores}"


def _purge_in_parts(socket: SocketOption, digests: list[bytes] | None) -> control.Message:
    part = None if digests is None else digests[:_DIGESTS_PER_REQUEST]
    purged = ask_at_length(socket, "purge", "Erasing", namespaces=part)
    if digests and digests[_DIGESTS_PER_REQUEST:]:
        rest = _purge_in_parts(socket, digests[_DIGESTS_PER_REQUEST:])
        for count in ("dram_blocks", "ssd_blocks"):
            purged[count] += rest[count]
        purged["missed"] |= rest["missed"]
    return purged


def ask_at_length(socket: SocketOption, op: str, doing: str, **fields: object) -> control.Message:
    """The daemon reports as it goes, so long work is told from a hang."""
    with (
        control.connect(control.candidate_sockets(socket), _SILENCE_SECONDS) as connection,
        Console(stderr=True).status(doing) as status,
    ):
        reply = control.call(connection, op, None, progress=True, **fields)
        while "unwritten_bytes" in reply:
            size, blocks = reply["unwritten_bytes"], reply["unsent_blocks"]
            if op == "flush":
                status.update(
                    f"{doing}: {format_size(size) if size else f'{blocks:,} blocks'} queued"
                )
            reply = control.receive(connection)
    if "error" in reply:
        raise OSError(reply["error"])
    return reply


def _meant_by(name: str, spaces: list[names.Space], all_matches: bool) -> list[names.Space]:
    matches = names.named(name, spaces)
    if names.is_ambiguous(matches) and not all_matches:
        new_console(stderr=True).print(namespace_table(matches))
        raise ValueError(
            f"{name!r} stands for all of those, so nothing was purged; "
            "give the names or namespaces that you mean, or pass --all-matches"
        )
    return matches
