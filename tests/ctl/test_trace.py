"""`ucmctl trace`, beside a real daemon."""

import gzip
import json
import signal
import subprocess

import pytest

from support.daemon import UCMCTL, run
from support.engine import prompt
from support.traffic import BLOCK_BYTES, Traffic, one_after_another, replay_through


@pytest.fixture
def record(directory, cleanups):
    """Starts a recording, and returns a function that ends it and gives its requests."""

    def start(daemon, name="trace.jsonl"):
        path = directory / name
        command = [*UCMCTL, "trace", path, "--socket", daemon.socket]
        process = cleanups.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        cleanups.callback(process.kill)
        assert b"Recording" in process.stderr.readline()

        def end(status=0):
            if status == 0:
                process.send_signal(signal.SIGINT)
            assert process.wait(30) == status, process.stderr.read()
            with (gzip.open if name.endswith(".gz") else open)(path, "rt") as lines:
                return [json.loads(line) for line in lines]

        return end

    return start


def test_the_splits_of_a_model_are_recorded_as_one(daemon, start_split, record):
    end, keys = record(daemon), prompt(1, 4)
    start_split(daemon, 1, 1).store(keys)
    assert start_split(daemon, 2, 1).peek(keys) == 4
    stored, found = end()
    assert stored["hash_ids"] == found["hash_ids"] == [0, 1, 2, 3]
    assert found["input_length"] == 4 * found["block_tokens"] > 0


def test_a_recording_is_the_traffic_and_predicts_a_larger_cache(start_daemon, record, directory):
    requests = Traffic().mixed(8)
    daemon = start_daemon(dram=128 * BLOCK_BYTES)
    end = record(daemon, "trace.jsonl.gz")
    replay_through(daemon.socket, requests)
    renumbered = one_after_another([requests])
    assert [(each["task"], each["hash_ids"]) for each in end()] == [
        (each["task"], each["hash_ids"]) for each in renumbered
    ]

    flags = "--capacity", 256, "--policy", "adaptive", "--json"
    (row,) = json.loads(run([*UCMCTL, "simulate", directory / "trace.jsonl.gz", *flags]).stdout)
    real = replay_through(start_daemon(dram=256 * BLOCK_BYTES).socket, requests)
    assert row["hit_ratio"] == pytest.approx(real, abs=0.01)


def test_repeated_lookups_and_stores_in_parts_make_one_line(daemon, start_engine, record):
    engine, keys = start_engine(daemon.socket), prompt(1, 12)
    end = record(daemon)
    assert [engine.kv.lookup(keys[:9]) for _ in range(3)] == [0, 0, 0]
    engine.store(keys[:4], task="chat")
    engine.store(keys[4:9], task="chat")
    engine.store(keys[9:], task="chat", decoded=3)
    assert engine.load(keys[:5]) == 5  # No lookup announced it, so it is a request too.
    first, second = end()
    assert first == {
        "timestamp": 0,
        "task": "chat",
        "input_length": 9 * 16,
        "output_length": 3 * 16,
        "block_tokens": 16,
        "block_bytes": 64 << 10,
        "decoded_blocks": 3,
        "hash_ids": list(range(12)),
    }
    assert second["hash_ids"] == list(range(5))


def test_models_share_no_ids(daemon, start_engine, record):
    end = record(daemon)
    for model in ("one", "two", "one"):
        engine = start_engine(daemon.socket, model=model)
        engine.peek(prompt(1, 2))
        engine.store(prompt(1, 2))
    assert [each["hash_ids"] for each in end()] == [[0, 1], [2, 3], [0, 1]]


def test_one_recording_runs_at_a_time(daemon, record):
    end = record(daemon)
    assert "another trace is being recorded" in daemon.ctl("trace").stderr
    assert end() == []
    assert daemon.ctl("trace", "--seconds", 0.1).returncode == 0


def test_the_end_of_the_daemon_ends_a_recording_with_an_error(daemon, record):
    end = record(daemon, "trace.jsonl.gz")
    daemon.end()
    assert end(status=1) == []


def test_with_no_daemon_an_earlier_file_is_left_alone(directory):
    (path := directory / "trace.jsonl").write_text("earlier")
    done = run([*UCMCTL, "trace", path, "--socket", directory / "absent.sock"])
    assert (done.returncode, path.read_text()) == (1, "earlier")
    assert "absent.sock" in done.stderr


def test_a_request_has_its_head_and_its_replys_length(daemon, start_engine, record):
    engine, keys = start_engine(daemon.socket), prompt(1, 12)
    end = record(daemon)
    for own in (0, 8, 12):  # What the engine's own cache has.
        request = engine.kv.request(keys, task="chat")
        for _ in range(2):
            engine.kv.release(request.match(start=own).hold)
        request.end(reply_tokens=5 + own)
    engine.peek(keys[:0])  # The ends have no answer, so this waits for them.
    fields = "task", "hash_ids", "engine_blocks", "output_length"
    assert [tuple(map(each.get, fields)) for each in end()] == [
        ("chat", list(range(12)), own or None, 5 + own) for own in (0, 8, 12)
    ]
