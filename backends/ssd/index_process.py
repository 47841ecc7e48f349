"""Serves one LMDB file to index.py, until the pipe closes or something fails."""

import fcntl
import itertools
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

import lmdb

_BATCH_ROWS = 2048  # The ring thread takes a batch at a time, between lookups.
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.BadTxnError,
    lmdb.VersionMismatchError,
)


def _answer(pipe: "Connection[Any, Any]", database: lmdb.Environment, changes: Any) -> None:
    with database.begin(write=changes is not None) as transaction:
        if changes is None:
            rows = iter(transaction.cursor())
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                pipe.send(("done", batch))
        for key, value in changes or ():
            if value:
                transaction.put(key, value)
            else:
                transaction.delete(key)
    pipe.send(("done", []))


def _serve(pipe: "Connection[Any, Any]", path: str, map_bytes: int) -> None:
    changes = pipe.recv()  # A failure to open is then the answer to a request.
    try:
        # A killed daemon's process may still be finishing its last transaction.
        fcntl.flock(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        with lmdb.open(path, map_bytes, subdir=False, lock=False) as database:
            while True:
                _answer(pipe, database, changes)
                changes = pipe.recv()
    except (lmdb.Error, OSError) as error:
        pipe.send(("damaged" if isinstance(error, _DAMAGE) else "failed", str(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
