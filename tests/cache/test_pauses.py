"""The ring thread's work comes in slices. benchmarks/pauses.py times them, and these do not."""

from pathlib import Path

from support.daemon import eventually, run
from support.engine import prompt
from ucmd.ipc.wire import control

TESTS = Path(__file__).parents[1]
SOURCES = "cache/block_index", "common/huge_vector", "common/memory", "common/hash"


def test_the_index_grows_without_copying_itself_and_loses_no_key(directory):
    csrc, program = TESTS.parent / "csrc", directory / "growing_index"
    includes = (f"-include{csrc / name}.cpp" for name in SOURCES)
    source = TESTS / "support/growing_index.cpp"
    built = run(["c++", "-std=c++20", "-O1", f"-I{csrc}", *includes, source, "-o", program])
    assert built.returncode == 0, built.stderr
    result = run([program])
    assert result.returncode == 0, result.stdout + result.stderr
    # One copy of the blocks would touch 10,000 pages.
    assert int(result.stdout) < 500


def test_work_that_is_sliced_is_finished(start_daemon, start_engine):
    """One long prefix has more blocks, and its holds more claims, than any slice takes."""
    daemon = start_daemon("--page-size", "4K", "--hold-seconds", "600", dram="128M")
    engine, keys = (
        start_engine(daemon.socket, blocks=1, block_bytes=64, timeout=60),
        prompt(1, 30_000),
    )
    assert engine.kv.store(keys, [0] * len(keys)).wait() == len(keys)
    for length in range(29_990, 30_000):
        assert engine.kv.lookup(keys[:length]) == length
    assert 0 < daemon.stats()["daemon"]["longest_pause_seconds"] < 60
    assert daemon.dram()["holds"] == 10
    engine.client.close()
    eventually(lambda: daemon.dram()["holds"] == 0)
    assert control.ask(daemon.socket, "purge", 60)["dram_blocks"] == len(keys)
    assert (daemon.dram()["used_bytes"], daemon.stats()["namespaces"]) == (0, [])
