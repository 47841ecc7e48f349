"""The flags of `ucmd`. They are passed on as text, so a flag and the file are read alike."""

from typing import Annotated, Any

import typer

from ucmd.backends.memory.arena_plan import StartError
from ucmd.commands import VersionFlag, fail, new_app
from ucmd.daemon import passwords
from ucmd.daemon.config import Source
from ucmd.daemon.logs import set_up_logging
from ucmd.daemon.run import run
from ucmd.ipc.text import parse_path

app = new_app()


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False, **more)


@app.command()
def serve(
    config: Annotated[str | None, _option("FILE", "A TOML file. Flags win over it.")] = None,
    socket: Annotated[str | None, _option("PATH", "Where to listen.", envvar="UCM_SOCKET")] = None,
    socket_mode: Annotated[
        str | None, _option("MODE", "600 (the default), 660 or 666. All who get in share all data.")
    ] = None,
    socket_group: Annotated[
        str | None, _option("GROUP", "A name or a number. Its members get in, by mode 660.")
    ] = None,
    dram: Annotated[
        str | None, _option("SIZE", "The arena, like 8G. Default: 1/8 of free memory, up to 8G.")
    ] = None,
    ssd: Annotated[
        list[str] | None,
        _option(
            "DIR:SIZE", "A directory on a drive, like /mnt/nvme/ucmd:500G. Repeat it for more."
        ),
    ] = None,
    ssd_writes_per_day: Annotated[
        str | None, _option("SIZE", "The most to write to each directory. Default: no limit.")
    ] = None,
    ssd_compress: Annotated[
        bool | None, typer.Option(help="Compress what is written to SSD. Default: no.")
    ] = None,
    ssd_shrink: Annotated[
        bool | None, typer.Option(help="Allow a size below a quarter of a directory's last.")
    ] = None,
    store: Annotated[
        list[str] | None,
        _option("URL", "A store shared with other hosts, like valkey://HOST. Repeat it for more."),
    ] = None,
    store_wait: Annotated[
        str | None, _option("SECONDS", "The most that a request waits for the stores. Default: 2.")
    ] = None,
    page_size: Annotated[str | None, _option("SIZE", "From 4K to 2M. Default: 16K.")] = None,
    backing: Annotated[str | None, _option("KIND", "shm (the default), memfd or hugetlb.")] = None,
    lock: Annotated[
        bool | None, typer.Option(help="Lock the arena in memory. Default: if that is allowed.")
    ] = None,
    numa: Annotated[
        str | None, _option("WHERE", "auto (near the GPUs), off, bind:0 or interleave:0-1.")
    ] = None,
    hbm: Annotated[
        list[str] | None,
        _option("GPU:SIZE", "A pool in a GPU's memory, like 0:8G. Repeat it for more."),
    ] = None,
    policy: Annotated[
        str | None, _option("NAME", "Eviction: adaptive (the default), lru, lfu, arc or unicache.")
    ] = None,
    history: Annotated[
        str | None, _option("SIZE", "The policy's memory of evicted blocks. Default: 1% of DRAM.")
    ] = None,
    decline_stores: Annotated[
        bool | None,
        typer.Option(help="Let the policy cut short a store that would cost hits. Default: yes."),
    ] = None,
    hold_seconds: Annotated[
        str | None, _option("SECONDS", "How long a lookup protects its blocks. Default: 5.")
    ] = None,
    quota: Annotated[
        list[str] | None,
        _option("MODEL:SHARE", "The most of a full tier that a model keeps, like llama:25%."),
    ] = None,
    pin_share: Annotated[
        str | None, _option("SHARE", "The most of DRAM that pins may keep. Default: 25%.")
    ] = None,
    max_age: Annotated[
        str | None,
        _option("DURATION", "Erase each block by then, like 12h or 30d. Default: never."),
    ] = None,
    log_format: Annotated[
        str | None, _option("FORM", "text, json or journal. Default: journal under systemd.")
    ] = None,
    log_level: Annotated[
        str | None, _option("LEVEL", "debug, info (the default), warning or error.")
    ] = None,
    metrics: Annotated[
        str | None, _option("HOST:PORT", "Serve Prometheus metrics there. Default: nowhere.")
    ] = None,
    version: VersionFlag = False,
) -> None:
    """Run the KV-cache daemon of this host."""
    flags = dict(locals())
    del flags["config"], flags["version"]
    try:
        file = None if config is None else parse_path(config)
    except ValueError as error:
        fail("ucmd", f"--config: {error}")
    try:
        source = Source(file, flags)
        settings = source.load()
        set_up_logging(settings.log_format, settings.log_level)
        if store:
            passwords.hide_in_arguments(settings.store)
        elif file:
            passwords.check_file(file, settings.store)
        run(source, settings)
    except StartError as error:
        fail("ucmd", error)


def main() -> None:
    app(prog_name="ucmd")
