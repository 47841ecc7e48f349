"""The median request to a server that answers at once, directly and through `ucmctl proxy`.

The server, the proxy and the client are separate processes, with connections kept open. Direct and
proxied requests take turns in rounds. The proxy has four engines to choose from, and no two prompts
are alike. The server is aiohttp's lowest level on uvloop, and does not parse the body.
"""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.report import print_table, wants_quick_run
from ucmd.ipc.text import format_size

Post = Callable[[bytes], float]  # Returns the request's seconds.

_PATH = "/v1/chat/completions"
_HEADERS = {"Content-Type": "application/json"}
_REPLY = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Yes."}}]}).encode()
_PROMPT_BYTES = (256, 8 << 10, 128 << 10)
_ROUND = 100


async def _answer(request: web.BaseRequest) -> web.Response:
    await request.read()
    return web.Response(body=_REPLY, content_type="application/json")


async def _serve(listeners: list[socket.socket]) -> None:
    runner = web.ServerRunner(web.Server(_answer, access_log=None))
    await runner.setup()
    for listener in listeners:
        await web.SockSite(runner, listener).start()
    await asyncio.Event().wait()


@contextlib.contextmanager
def _servers() -> Iterator[tuple[int, int]]:
    """Yields an engine's port and the proxy's."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
    ports = [listener.getsockname()[1] for listener in listeners]
    server = multiprocessing.get_context("fork").Process(
        target=lambda: uvloop.run(_serve(listeners)), daemon=True
    )
    server.start()
    command = [sys.executable, "-m", "ucmd.ctl", "proxy", "--port=0"]
    command += [f"--engine=127.0.0.1:{port}" for port in ports]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            assert proxy.stderr
            listening = next(line for line in proxy.stderr if "listening on" in line)
            yield ports[0], int(listening.rpartition(":")[2])
        finally:
            proxy.terminate()
            server.kill()


@contextlib.contextmanager
def _standard_client(port: int) -> Iterator[Post]:
    def post(body: bytes) -> float:
        started = time.perf_counter()
        connection.request("POST", _PATH, body, _HEADERS)
        assert connection.getresponse().read() == _REPLY
        return time.perf_counter() - started

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        yield post


@contextlib.contextmanager
def _aiohttp_client(port: int) -> Iterator[Post]:
    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=_HEADERS)

    async def post(body: bytes) -> float:
        started = time.perf_counter()
        async with session.post(_PATH, data=body) as reply:
            assert await reply.read() == _REPLY
        return time.perf_counter() - started

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        session = loop.run_until_complete(connect())
        yield lambda body: loop.run_until_complete(post(body))
        loop.run_until_complete(session.close())


def _body(prompt_bytes: int) -> bytes:
    content = (uuid.uuid4().hex + " and so on" * (prompt_bytes // 10))[:prompt_bytes]
    return json.dumps({"model": "any", "messages": [{"role": "user", "content": content}]}).encode()


def _rows(ports: tuple[int, int], rounds: int) -> Iterator[list[str]]:
    for name, client in (("http.client", _standard_client), ("aiohttp", _aiohttp_client)):
        with client(ports[0]) as post_direct, client(ports[1]) as post_proxied:
            for size in _PROMPT_BYTES:
                seconds: dict[Post, list[float]] = {post_direct: [], post_proxied: []}
                for _ in range(rounds):
                    bodies = [_body(size) for _ in range(_ROUND)]
                    for post, samples in seconds.items():
                        samples += map(post, bodies)
                direct, proxied = map(statistics.median, seconds.values())
                yield [
                    *(name, format_size(size), f"{direct * 1e6:.0f}", f"{proxied * 1e6:.0f}"),
                    f"{1000 * (proxied - direct):.2f}",
                ]


def main() -> None:
    rounds = 1 if wants_quick_run(__doc__) else 30
    with _servers() as ports:
        headings = "Client", "Prompt", "Direct, µs", "Proxied, µs", "Added, ms"
        print_table(headings, _rows(ports, rounds))


if __name__ == "__main__":
    main()
