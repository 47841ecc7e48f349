"""The command itself. It imports the HTTP libraries only once the flags are known to be good."""

import logging
from typing import Annotated, Any

import typer

from ucmd.commands import seconds_option
from ucmd.ipc.text import parse_path, parse_size
from ucmd.proxy.addresses import Sources, parse_hosts, parse_names, read_hosts

_EXTRA = ("aiohttp", "msgspec", "uvloop")


def _option(*names: str, metavar: str, text: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def proxy(
    engine: Annotated[
        list[str] | None,
        _option(
            "--engine",
            "--decode",
            metavar="URL[,URL]",
            text="An engine that answers requests. Repeat it for each host, and join with commas "
            "the engines that share a daemon.",
        ),
    ] = None,
    engine_file: Annotated[
        str | None,
        _option(metavar="FILE", text="Such engines, a host on each line. Changes apply at once."),
    ] = None,
    engine_dns: Annotated[
        list[str] | None,
        _option(metavar="NAME:PORT", text="Such an engine at each address that the name has."),
    ] = None,
    prefill: Annotated[
        list[str] | None,
        _option(metavar="URL[,URL]", text="Likewise, an engine that computes their prompts."),
    ] = None,
    prefill_file: Annotated[str | None, _option(metavar="FILE", text="As --engine-file.")] = None,
    prefill_dns: Annotated[
        list[str] | None, _option(metavar="NAME:PORT", text="As --engine-dns.")
    ] = None,
    host: Annotated[str, _option(metavar="ADDRESS", text="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    load_bound: Annotated[
        float, _option(metavar="FACTOR", text="The most that an engine gets, over its share.")
    ] = 1.25,
    max_body: Annotated[str, _option(metavar="SIZE", text="Larger requests are refused.")] = "32M",
    prefill_timeout: Annotated[
        float, seconds_option("After this, the decoder computes the prompt.")
    ] = 120,
    tokenize: Annotated[
        bool, typer.Option("--tokenize", help="Also serve /tokenize, which no API key guards.")
    ] = False,
) -> None:
    """Serve the OpenAI API, and send each request to the engine that has its prefix."""
    engines = _sources("--engine", engine, engine_file, engine_dns)
    prefills = _sources("--prefill", prefill, prefill_file, prefill_dns)
    if not engines:
        raise ValueError("there is no engine; give --engine, --engine-file or --engine-dns")
    if not 1 <= load_bound <= 1000:
        raise ValueError(f"--load-bound must be from 1 to 1000, not {load_bound:g}")
    if not 0 < prefill_timeout <= 86400:
        raise ValueError(f"--prefill-timeout must be over 0, up to 86400, not {prefill_timeout:g}")
    if not host.strip():  # It would mean every interface.
        raise ValueError("--host is empty; give an address, or 0.0.0.0 for all")
    try:
        max_body_bytes = parse_size(max_body)
    except ValueError as error:
        raise ValueError(f"--max-body: {error}") from None
    if not max_body_bytes:
        raise ValueError(f"--max-body cannot be {max_body}")
    try:
        from ucmd.proxy.run import Settings, run
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise ValueError(f"the proxy needs {error.name}; pip install 'ucmd[proxy]'") from None
    logging.basicConfig(format="ucmctl proxy: %(message)s", level=logging.INFO)
    run(
        Settings(
            engines, prefills, host, port, load_bound, max_body_bytes, prefill_timeout, tokenize
        )
    )


def _sources(
    flag: str, hosts: list[str] | None, file: str | None, names: list[str] | None
) -> Sources:
    path = parse_path(file) if file is not None else None
    if path:
        read_hosts(path)  # At the start a mistake is fatal.
    return Sources(parse_hosts(flag, hosts or []), path, parse_names(f"{flag}-dns", names or []))
