"""The manual's Python examples work."""

import os
import sys

import pytest

from support import manual
from support.daemon import run


def run_example(daemon, code):
    result = run([sys.executable, "-c", code], env={**os.environ, "UCM_SOCKET": str(daemon.socket)})
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_clients_examples_run(daemon):
    first, *later = manual.snippets("docs/client.md", "python")
    # The later ones are fragments, for a client that is still open.
    reopen = 'kv = Client().register("my-model@revision", tensors)\nown = 2\n'
    report = "print(loaded, request.present, request.admitted)"
    output = run_example(daemon, reopen.join([first, *later]) + report)
    assert output.split() == ["6", "6", "None"]


@pytest.mark.parametrize("page", ["docs/transformers.md", "docs/beyond.md"])
def test_the_transformers_examples_run(start_daemon, page):
    daemon = start_daemon(dram="512M")
    assert "Reuse(" in run_example(daemon, manual.snippets(page, "python")[0])
    assert daemon.dram()["used_bytes"] > 0


def test_the_released_examples_are_among_those_that_run():
    """If a page changes one, the released form needs a test of its own."""
    current = {code for page in manual.PAGES for code in manual.snippets(page, "python")}
    assert set(manual.snippets(manual.RELEASED, "python")) <= current
    for start in ("vllm serve", "python -m sglang"):
        shown = [words for page in manual.PAGES for words in manual.commands(page, start)]
        released = manual.commands(manual.RELEASED, start)
        assert released
        assert all(words in shown for words in released)
