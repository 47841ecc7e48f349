"""Takes a trace's file apart into JSON objects, whether it has one to a line or is one document."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ucmd.ipc.text import format_size

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_LINE_BYTES = 32 << 20
_MAX_DOCUMENT_BYTES = 256 << 20  # Parsed at once, it takes about ten times that.


class Documents:
    """`place` names the object that was last given, for an error to begin with."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.place = self._name = name
        buffered: io.BufferedReader[Any] = io.BufferedReader(file)
        stream = gzip.open(buffered) if buffered.peek(2).startswith(_GZIP_MAGIC) else buffered  # noqa: SIM115
        # Bytes that are not UTF-8 fail later, on their own line, or are part of a label.
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        number, is_first = 0, True
        try:
            while line := self._text.readline(_MAX_LINE_BYTES + 1):
                number += 1
                self.place = f"{self._name}, line {number}"
                if line.isspace():
                    continue
                if is_first and (line.lstrip()[0] == "[" or line.strip() == "{"):
                    yield from self._whole("\n" * (number - 1) + line)
                    return
                if len(line) > _MAX_LINE_BYTES:
                    raise ValueError(f"it is over the limit of {format_size(_MAX_LINE_BYTES)}")
                is_first = False
                yield _as_object(self._parse(line, is_line=True))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.place = self._name
            raise ValueError(f"the gzip data is damaged after line {number}: {error}") from None

    def _whole(self, start: str) -> Iterator[dict[str, Any]]:
        self.place = self._name
        text = start + self._text.read(_MAX_DOCUMENT_BYTES)
        if len(text) > _MAX_DOCUMENT_BYTES:
            raise ValueError(
                f"as one JSON document it is over the limit of {format_size(_MAX_DOCUMENT_BYTES)}; "
                "write one request to a line"
            )
        document = self._parse(text, is_line=False)
        for number, item in enumerate(document if isinstance(document, list) else [document], 1):
            self.place = f"{self._name}, item {number}"
            yield _as_object(item)

    def _parse(self, text: str, is_line: bool) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if "\0" in text:
                raise ValueError("it is not UTF-8 text; save the trace as UTF-8") from None
            if not is_line:
                self.place = f"{self._name}, line {error.lineno}"
            column = error.pos + 1 if is_line else error.colno
            where = f"{error.msg.removesuffix(' at')} at column {column}"
            raise ValueError(
                f"it is not JSON ({where}); a trace has one request to a line"
            ) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def _as_object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object; a trace has one request to a line")
    return value
