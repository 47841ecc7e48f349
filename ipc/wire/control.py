"""The control socket: where it is, and the length-prefixed msgpack maps that cross it."""

import contextlib
import os
import socket
import stat
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack

from ucmd._native import PROTOCOL_VERSION
from ucmd.ipc.text import parse_path

SERVICE_SOCKET = Path("/run/ucmd/ucmd.sock")
# What this release can do beyond its protocol version. An attachment uses what both sides have.
FEATURES = ("close",)
MAX_REQUEST_BYTES = 64 << 10
_MAX_REPLY_BYTES = 256 << 20
_MAX_PATH_BYTES = 107
_MAX_DESCRIPTORS = 64
_OTHER_PROTOCOL = "the client speaks protocol"  # Every version refuses with these words.
_LENGTH = struct.Struct("<I")

Message = dict[str, Any]
SocketPath = str | os.PathLike[str]


class DaemonUnavailable(ConnectionError):
    """No daemon answers on the socket, or it refuses this client."""


class OtherProtocol(DaemonUnavailable):
    """The daemon speaks another version, and will until it is replaced."""


class MalformedMessage(ConnectionError):
    pass


def own_sockets() -> list[Path]:
    """This user's default sockets. A daemon listens on the first."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    in_tmp = Path(f"/tmp/ucmd-{os.geteuid()}/ucmd.sock")
    # `su` leaves the variable pointing at another user's directory.
    return [Path(runtime, "ucmd/ucmd.sock"), in_tmp] if runtime and _is_ours(runtime) else [in_tmp]


def _is_ours(path: SocketPath) -> bool:
    try:
        return os.lstat(path).st_uid == os.geteuid()
    except OSError:
        return False


def is_squatted(path: Path) -> bool:
    """Whether another user has made the directory of a default socket."""
    return path in own_sockets() and os.path.lexists(path.parent) and not _is_ours(path.parent)


def checked_path(path: SocketPath) -> Path:
    absolute = parse_path(path, "unix")
    length = len(os.fsencode(absolute))
    if length > _MAX_PATH_BYTES:
        raise ValueError(
            f"the socket path {str(absolute)!r} is too long: "
            f"{length} bytes, and Linux allows {_MAX_PATH_BYTES}"
        )
    return absolute


def candidate_sockets(path: SocketPath | None) -> list[Path]:
    """Where a client looks for the daemon, in order."""
    chosen = path or os.environ.get("UCM_SOCKET")
    return [checked_path(chosen)] if chosen else [*own_sockets(), SERVICE_SOCKET]


class Connection(socket.socket):
    path: Path  # As this process sees it: in a container, the daemon's own name for it is no use.


def connect(candidates: Sequence[Path], timeout: float) -> Connection:
    failures = []
    for path in candidates:
        if is_squatted(path):
            failures.append(f"{path} (its directory belongs to another user)")
            continue
        connection = Connection(socket.AF_UNIX)
        connection.path = path
        connection.settimeout(timeout)
        try:
            connection.connect(str(path))
        except OSError as error:
            connection.close()
            advice = _advise_on_access(path) if isinstance(error, PermissionError) else ""
            failures.append(f"{path} ({error.strerror or error}{advice})")
        else:
            return connection
    raise DaemonUnavailable(f"no ucmd daemon at {' or '.join(failures)}")


def _advise_on_access(path: Path) -> str:
    with contextlib.suppress(OSError):
        if (status := path.stat()).st_mode & stat.S_IWGRP:
            try:
                group = path.group()
            except KeyError:
                return f"; join the group {status.st_gid} (--group-add, or supplementalGroups)"
            return f"; join the group {group}: `usermod -aG {group} USER`, and log in again"
    return "; run as the daemon's user, or start it with --socket-group"


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    body = msgpack.packb(message, unicode_errors="replace")
    socket.send_fds(connection, [_LENGTH.pack(len(body))], descriptors, socket.MSG_NOSIGNAL)
    connection.sendall(body, socket.MSG_NOSIGNAL)


def receive(
    connection: socket.socket, limit: int = _MAX_REPLY_BYTES, descriptors: list[int] | None = None
) -> Message:
    """Reads one message. Descriptors that come with it are appended, for the caller to close."""
    timeout = connection.gettimeout()
    deadline = None if timeout is None else time.monotonic() + timeout

    def read(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("timed out")
            if descriptors is None:
                part = connection.recv(size - len(data))
            else:
                part, received, _, _ = socket.recv_fds(
                    connection, size - len(data), _MAX_DESCRIPTORS
                )
                for descriptor in received:
                    os.set_inheritable(descriptor, False)
                descriptors.extend(received)
            if not part:
                raise ConnectionResetError("the connection was closed")
            data += part
        return bytes(data)

    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    if length > limit:
        raise MalformedMessage(f"a message of {length} bytes is over the limit of {limit}")
    try:
        message = msgpack.unpackb(read(length))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MalformedMessage("a message is not msgpack") from error
    if not isinstance(message, dict):
        raise MalformedMessage("a message is not a map")
    return message


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def call(
    connection: Connection, op: str, descriptors: list[int] | None = None, **fields: object
) -> Message:
    """Sends a request, and returns the daemon's reply."""
    try:
        # A daemon that refuses us may hang up first, and its reason is still there to be read.
        with contextlib.suppress(BrokenPipeError):
            send(connection, {"protocol": PROTOCOL_VERSION, "op": op, **fields})
        reply = receive(connection, descriptors=descriptors)
    except OSError as error:
        raise DaemonUnavailable(
            f"the ucmd daemon at {connection.path} does not answer ({error})"
        ) from error
    if "error" in reply:
        kind = OtherProtocol if _OTHER_PROTOCOL in str(reply["error"]) else DaemonUnavailable
        raise kind(f"the ucmd daemon at {connection.path} refuses: {reply['error']}")
    return reply


def protocol_refusal(request: Message) -> str | None:
    """Why the daemon cannot serve a request of another version."""
    if request.get("protocol") == PROTOCOL_VERSION:
        return None
    return (
        f"{_OTHER_PROTOCOL} {request.get('protocol')!r:.40}, and the daemon "
        f"{PROTOCOL_VERSION}; install the same release of ucmd for both"
    )


def common_features(message: Message) -> list[str]:
    """Those that both this side and the sender of a hello or an offer have."""
    theirs = message.get("features", [])
    if not isinstance(theirs, list):
        raise MalformedMessage("the features are not a list")
    return [feature for feature in FEATURES if feature in theirs]


def ask(path: SocketPath | None, op: str, timeout: float = 5.0, **fields: object) -> Message:
    """One request, on a connection of its own."""
    with connect(candidate_sockets(path), timeout) as connection:
        return call(connection, op, None, **fields)
