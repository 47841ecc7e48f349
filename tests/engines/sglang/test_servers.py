"""Two whole servers of a tiny model with full and sliding-window layers, on a CPU."""

import base64
import contextlib
import json
import pickle
import re
import signal
import subprocess
import tempfile
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from engines.sglang.events import check_events, flags_for
from engines.sglang.models import PAGE, SLIDING, prompt, save_model
from engines.sglang.owners import check_salts_pins_and_staying_out
from engines.sglang.server import Server
from support.daemon import UCMCTL, Daemon, eventually
from support.router import Subscriber
from ucmd import Client, Namespace, block_layout

TOLERANCE = 1e-4
FREES_EARLY = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": "1"}


@pytest.fixture(scope="module")
def routers():
    with (
        contextlib.closing(Subscriber(kv_events)) as a,
        contextlib.closing(Subscriber(kv_events)) as b,
    ):
        yield a, b


@pytest.fixture(scope="module")
def host(routers):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-test-")))
        model = save_model(folder / "model", "olmo3", **SLIDING)
        daemon = Daemon(folder / "ucmd.sock", ["--dram", "128M"])
        stack.callback(daemon.clean_up)
        daemon.start()
        time.sleep(1)  # A process's start is known only to the second.
        first = Server(
            daemon, model, folder / "first", "--max-total-tokens", 4096, *flags_for(routers[0])
        )
        stack.callback(first.kill)
        flags = "--max-total-tokens", 6144, "--enable-metrics", *flags_for(routers[1])
        second = Server(
            daemon, model, folder / "second", *flags, env=FREES_EARLY, fixed_weights=True
        )
        stack.callback(second.kill)
        for server in (first, second):
            server.wait_until_serving()
        yield daemon, first, second


def stored(daemon, server, tokens, **request):
    """Generates, and waits until the daemon has the reply too."""
    reply = server.generate(tokens, **request)
    with opened(daemon) as kv:
        keys = keys_of(tokens + reply.tokens[:-1])
        eventually(lambda: kv.match(keys).longest == len(keys))
    return reply


@contextlib.contextmanager
def opened(daemon):
    """The servers' shared namespace, bound to one page of zeros."""
    (shared,) = eventually(
        lambda: [space for space in daemon.stats()["namespaces"] if "@files:" in space["model"]]
    )
    parts = json.loads(shared["description"])
    (shard,) = parts["shards"]
    zeros = [[torch.zeros(1, PAGE, 2, 16)] * 2] * 2
    layouts = {shard: [block_layout(group) for group in zeros]}
    with Client(daemon.socket, required=True) as client:
        namespace = Namespace(parts["model"], PAGE, layouts, parts["windows"], parts["facts"])
        yield client.open(namespace, zeros)


def keys_of(tokens, salt=None):
    key = RadixKey(array("q", tokens), cache_salt=salt).page_aligned(PAGE)
    return [bytes.fromhex(page) for page in get_storage_hash_str(key, page_size=PAGE)]


def test_a_second_server_matches_a_cold_run_and_zeroed_blocks_do_not(host):
    daemon, first, second = host
    cold = stored(daemon, first, prompt(200))
    warm = second.generate(prompt(200))
    assert (cold.cached, warm.cached, warm.details["storage"]) == (0, 192, 192)
    assert warm.tokens == cold.tokens
    assert warm.distance(cold) < TOLERANCE
    eventually(lambda: daemon.stats()["traffic"]["loaded_blocks"] == 12 + 3)
    assert re.search(r"linker_load_tokens_total\{.*\} 192", second.metrics())

    with opened(daemon) as kv:
        # A whole server has settled settings of its own accord, and none of those counts.
        assert not [name for name in kv.namespace.facts if re.search(r"\.|^SGLANG_", name)]
        assert kv.store(keys_of(prompt(200), "zeroed"), [[0] * 12] * 2).wait() == 12
    control = second.generate(prompt(200), cache_salt="zeroed")
    assert control.cached == 192
    assert control.distance(cold) > 100 * TOLERANCE


def test_the_next_turn_on_another_server_reuses_the_reply(host):
    """SGLang's window is a token shorter in decoding, so a cold run is no reference for this."""
    daemon, first, second = host
    turn = prompt(74, 1) + stored(daemon, first, prompt(74, 1), new_tokens=8).tokens
    warm = second.generate(turn + prompt(20, 2))
    assert warm.cached == 80
    own = first.generate(turn + prompt(20, 2))
    assert own.details["device"] == 80
    assert warm.distance(own) < TOLERANCE


def test_the_daemon_learns_a_requests_task_and_its_generated_pages(host, tmp_path, cleanups):
    daemon, first, second = host
    for seed, server in enumerate((first, second), 80):  # Their earlier stores end before these.
        stored(daemon, server, prompt(20, seed))
    command = [*UCMCTL, "trace", tmp_path / "trace.jsonl", "--socket", daemon.socket]
    recorder = cleanups.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
    cleanups.callback(recorder.kill)
    assert b"Recording" in recorder.stderr.readline()
    before = daemon.stats()["traffic"]["stored_blocks"]
    first.generate(prompt(46, 8), new_tokens=4, session_id="ucmd_task=agent;user-7")
    # Three pages of two groups. Waiting by lookups would put requests of our own in the trace.
    eventually(lambda: daemon.stats()["traffic"]["stored_blocks"] >= before + 3 * 2)
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(30) == 0
    lines = list(map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines()))
    assert {line["task"] for line in lines} == {"agent"}
    assert [(len(line["hash_ids"]), line["decoded_blocks"]) for line in lines] == [(3, 1)]


def test_on_default_settings_a_shared_prefix_hits_under_a_different_suffix(host):
    daemon, first, second = host
    one, two = (prompt(96, 7) + prompt(100, seed) for seed in (4, 5))
    stored(daemon, first, one)
    warm = second.generate(two)
    assert warm.cached == 96
    assert warm.distance(second.generate(two, cache_salt="cold")) < TOLERANCE


def test_a_server_that_frees_windows_early_shares_one_where_two_prompts_part(host):
    daemon, first, second = host
    one, two, three = (prompt(96, 3) + prompt(100, seed) for seed in (4, 5, 6))
    stored(daemon, second, one)
    with opened(daemon) as kv:
        assert kv.match(keys_of(three)).longest == 0
    stored(daemon, second, two)
    warm = first.generate(three)
    assert warm.cached == 96
    assert warm.distance(first.generate(three, cache_salt="cold")) < TOLERANCE


def test_kv_events_tell_what_the_daemon_holds(host, routers):
    check_events(*host, routers, "CPU_PINNED")


def test_salts_pins_and_staying_out(host):
    check_salts_pins_and_staying_out(*host)


def test_daemon_faults_under_load_fail_no_request_and_change_no_output(host, cleanups):
    daemon, first, second = host
    cleanups.callback(daemon.process.send_signal, signal.SIGCONT)
    prompts = [prompt(70, seed) for seed in range(10, 14)]
    cold = [stored(daemon, first, tokens) for tokens in prompts]
    with ThreadPoolExecutor(2) as clients:
        for fault in (signal.SIGSTOP, None, signal.SIGCONT, signal.SIGKILL, None):
            second.flush()
            replies = zip(clients.map(second.generate, prompts), cold, strict=True)
            for position, (ours, theirs) in enumerate(replies):
                if fault and not position:
                    daemon.process.send_signal(fault)
                assert ours.tokens == theirs.tokens
                assert ours.distance(theirs) < TOLERANCE
    daemon.process.wait()
    daemon.start()
    eventually(lambda: len(daemon.stats()["clients"]) == 2)
    again = stored(daemon, first, prompt(70, 20))
    warm = second.generate(prompt(70, 20))
    assert warm.cached == 64
    assert warm.distance(again) < TOLERANCE


def test_updated_weights_neither_get_old_blocks_nor_give_new_ones(host, tmp_path):
    """It leaves the first server with other weights, so it comes last."""
    daemon, first, second = host
    old = stored(daemon, second, prompt(70, 30))
    path = save_model(tmp_path, "olmo3", seed=1, **SLIDING)
    first.post("update_weights_from_disk", model_path=path, flush_cache=False)
    new = first.generate(prompt(70, 30))
    assert new.cached == 0
    assert new.distance(old) > 100 * TOLERANCE
    first.generate(prompt(70, 31))
    first.flush()  # It waits for the saves.
    assert second.generate(prompt(70, 31)).cached == 0
    assert "ucmd shares nothing with other engines from now on" in first.log()

    first.post("update_weights_from_disk", model_path=second.model)
    again = first.generate(prompt(70, 30))
    assert again.cached == 64
    assert again.distance(old) < TOLERANCE

    first.post("begin_weight_update")
    name = "model.layers.0.post_attention_layernorm.weight"
    tensors = base64.b64encode(pickle.dumps([(name, torch.full((64,), 3.0))])).decode()
    first.post("update_weights_from_tensor", serialized_named_tensors=[tensors], flush_cache=False)
    first.post("end_weight_update")
    old = stored(daemon, second, prompt(70, 32))
    new = first.generate(prompt(70, 32))
    assert new.cached == 0
    assert new.distance(old) > 100 * TOLERANCE
