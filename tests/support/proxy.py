"""A real `ucmctl proxy`, and small HTTP servers to stand behind it."""

import contextlib
import http.client
import http.server
import json
import re
import socket
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

from support.daemon import UCMCTL, eventually

CHAT = "/v1/chat/completions"


class Proxy(contextlib.ExitStack):
    def __init__(self, *flags, ucmctl=UCMCTL):
        super().__init__()
        log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self._log = Path(log.name)
        self.process = subprocess.Popen([*ucmctl, "proxy", "--port=0", *flags], stderr=log)
        self.callback(self._stop)
        self.port = int(eventually(self._listening, 120)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def _listening(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", self.log())

    def _stop(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log(), self.log()

    def log(self):
        return self._log.read_text()

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        self.callback(connection.close)
        return connection

    def send(self, body, path=CHAT, headers=None, method="POST"):
        """Returns the connection, with the reply yet to be read."""
        connection = self.connect()
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(
            method, path, body, {"Content-Type": "application/json"} | (headers or {})
        )
        return connection

    def ask(self, *arguments, **options):
        """Returns the reply's status and its JSON."""
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def health(self):
        return self.ask(None, "/health", method="GET")[1]

    def wait_until(self, *up, role="engines"):
        eventually(lambda: tuple(engine["up"] for engine in self.health()[role]) == up)


class Exchange(http.server.BaseHTTPRequestHandler):
    """One request to a `Backend`, and the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/health":
            health = self.server.health  # None is an engine that has frozen.
            return self.reply({}, health) if health else self.wait_for_hang_up()
        self.server.received.append((self.command, self.path, self.headers, self.body))
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_HEAD = do_DELETE = do_POST

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, headers=()):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self._begin(status, [("Content-Length", len(body)), *headers])
        self.wfile.write(body)

    def begin_stream(self):
        self._begin(200, [("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked")])

    def stream(self, chunk):
        """An empty chunk ends it."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def drop(self):
        self.close_connection = True

    def wait_for_hang_up(self):
        self.drop()
        with contextlib.suppress(ConnectionError):
            self.connection.recv(1)
        self.server.hang_ups += 1

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()


class Backend(http.server.ThreadingHTTPServer):
    """A test sets `answer` to a function of an `Exchange`. By default it gives its own URL."""

    request_queue_size = 256

    def __init__(self, port=0, certificate=None, address="127.0.0.1"):
        super().__init__((address, port), Exchange)
        self.url = f"http{'s' if certificate else ''}://{address}:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.connections = []
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.answer = lambda exchange: exchange.reply({"from": self.url})
        self.received = []
        self.hang_ups = 0
        self.health = 200

    def last_json(self):
        return json.loads(self.received[-1][-1])

    def kill(self):
        self.shutdown()
        self.server_close()
        self.close_connections()

    def close_connections(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *error):
        self.kill()


def chat(topic, turns=1):
    system = {"role": "system", "content": "Be brief. " * 30}
    user = [{"role": "user", "content": f"{topic}, part {n}. " * 300} for n in range(turns)]
    return {"model": "m", "messages": [system, *user]}
