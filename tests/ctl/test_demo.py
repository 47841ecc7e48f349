"""`ucmctl demo`, as a user runs it."""

import os
import re
import sys

import pytest
import tokenizers
import transformers

from support.daemon import UCMCTL, run
from support.tiny_model import tiny_model
from ucmd.ctl.demo.command import print_verdict
from ucmd.ctl.demo.messages import Answer

SLOW_WORKERS = """
import sys, time
if any("ucmd.worker" in word for word in sys.orig_argv):
    time.sleep(2)
"""


def demo(*flags, **environment):
    return run([*UCMCTL, "demo", *flags], env={**os.environ, **environment})


def complaint(result):
    """The one line that a failed run prints besides its progress."""
    assert result.returncode == 1
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Process "))
    return line


def test_later_processes_reuse_the_prompt_across_a_crash_and_agree(directory):
    # A restarted daemon serves before a drive that opens this slowly.
    (directory / "sitecustomize.py").write_text(SLOW_WORKERS)
    result = demo("--tokens", "300", TMPDIR=str(directory), PYTHONPATH=str(directory))
    assert result.returncode == 0, result.stderr
    runs = re.findall(r"first token in [\d.]+ s, with (\d+) of 300 .*\n  (.+)", result.stdout)
    assert [loaded for loaded, _ in runs] == ["0", "288", "288"]
    assert runs[0][1] == runs[1][1] == runs[2][1]
    assert result.stdout.count("The outputs agree") == 2
    assert "A new one has 19 blocks in DRAM and 19 on SSD" in result.stdout
    assert "Process 2: loading HuggingFaceTB/SmolLM2-135M-Instruct" in result.stderr
    assert not list(directory.glob("ucmd-*"))


def test_a_model_that_cannot_be_cached_gets_one_line(directory):
    tiny_model("rwkv").save_pretrained(directory)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(directory)
    assert re.search("a state of its own.*another --model", complaint(demo("--model", directory)))


def test_a_bad_model_name_gets_one_harmless_line():
    result = demo("--model", "no/such\x1b[2J[bold]model", HF_HUB_OFFLINE="1")
    assert re.search(r"cannot load no/such\\x1b\[2J\[bold\]model.*give --model", complaint(result))
    assert "\x1b" not in result.stderr


def test_missing_libraries_get_one_line_with_the_fix():
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); "
        "from ucmd.ctl.main import main; main()"
    )
    result = run([sys.executable, "-c", script, "demo"])
    assert complaint(result).endswith("pip install torch transformers")


def test_a_prompt_too_short_to_cache_is_refused():
    assert "--tokens must be from 64" in complaint(demo("--tokens", "3"))


def test_different_outputs_or_a_miss_are_a_failure():
    first = Answer(1.0, 300, 0, [5, 6], "text")
    with pytest.raises(ValueError, match="the outputs differ"):
        print_verdict(first, first._replace(loaded_tokens=299, token_ids=[5, 7]))
    with pytest.raises(ValueError, match="found nothing in the cache"):
        print_verdict(first, first)
