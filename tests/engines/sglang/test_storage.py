"""Whole servers with HiCache and `UcmdStorage`. These also run on SGLang 0.5.21."""

import collections
import contextlib
import itertools
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.pool_host import mha

from engines.sglang.events import check_events, flags_for
from engines.sglang.models import SLIDING, prompt, save_model
from engines.sglang.owners import check_salts_pins_and_staying_out
from engines.sglang.server import Server, hicache
from support.daemon import Daemon, eventually
from support.router import Subscriber
from ucmd.engine_shims.sglang.host_pools import page_views
from ucmd.engine_shims.sglang.host_splits import _layout

TOLERANCE = 1e-4
# SGLang 0.5 keeps this model's sliding-window layers in the pool of full attention.
WINDOW_PAGES = 0 if version("sglang").startswith("0.") else 3


@contextlib.contextmanager
def serving(kind, shape, *flags, servers, routers=(), splits=()):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-test-")))
        model = save_model(folder / "model", kind, **shape)
        daemon = Daemon(folder / "ucmd.sock", ["--dram", "64M"])
        stack.callback(daemon.clean_up)
        daemon.start()
        time.sleep(1)  # A process's start is known only to the second.
        ranks = 2 if splits else 1
        env = {"HICACHE_ON_CPU": "1", "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks)}
        flags, started = ("--max-total-tokens", 4096, *flags), []
        for number, options in enumerate(servers):
            log = folder / f"{number}.log"
            own = *flags, *(flags_for(routers[number]) if routers else ())
            own += splits[number] if splits else ()
            started.append(Server(daemon, model, log, *own, env=env, through=hicache, **options))
            stack.callback(started[-1].kill)
        for server in started:
            server.wait_until_serving()
        yield daemon, *started


@pytest.fixture(scope="module")
def routers():
    with (
        contextlib.closing(Subscriber(kv_events)) as a,
        contextlib.closing(Subscriber(kv_events)) as b,
    ):
        yield a, b


@pytest.fixture(scope="module")
def host(routers):
    with serving("olmo3", SLIDING, servers=[{}, {"fixed_weights": True}], routers=routers) as host:
        yield host


def saved(daemon, server, tokens, blocks):
    before = daemon.stats()["traffic"]["stored_blocks"]
    reply = server.generate(tokens)
    eventually(lambda: daemon.stats()["traffic"]["stored_blocks"] >= before + blocks, 30)
    return reply


def check_hit_and_control(daemon, first, second, blocks):
    cold = saved(daemon, first, prompt(200), blocks)
    second.flush()
    warm = second.generate(prompt(200))
    assert (cold.cached, warm.cached, warm.details["storage"]) == (0, 192, 192)
    assert warm.distance(cold) < TOLERANCE
    second.flush()
    daemon.zero_every_block()
    control = second.generate(prompt(200))
    assert control.cached == 192
    assert control.distance(cold) > 100 * TOLERANCE


def test_a_second_server_matches_a_cold_run_and_zeroed_blocks_do_not(host):
    check_hit_and_control(*host, blocks=12 + WINDOW_PAGES)


def test_kv_events_tell_what_the_daemon_holds(host, routers):
    check_events(*host, routers, "DISK")


def test_salts_pins_and_staying_out(host):
    check_salts_pins_and_staying_out(*host)


def test_a_salt_keeps_a_request_apart_and_a_dead_daemon_fails_none(host):
    daemon, first, second = host
    cold = saved(daemon, first, prompt(70, 1), 4 + WINDOW_PAGES)
    assert second.generate(prompt(70, 1), cache_salt="other").cached == 0
    daemon.process.kill()
    daemon.process.wait()
    reply = second.generate(prompt(70, 1))
    assert reply.cached == 0
    assert reply.distance(cold) < TOLERANCE
    daemon.start()
    eventually(lambda: len(daemon.stats()["clients"]) == 2)


def test_updated_weights_get_no_old_blocks(host, tmp_path):
    daemon, first, second = host
    old = saved(daemon, first, prompt(70, 2), 4 + WINDOW_PAGES)
    path = save_model(tmp_path, "olmo3", seed=1, **SLIDING)
    second.post("update_weights_from_disk", model_path=path, flush_cache=False)
    new = second.generate(prompt(70, 2))
    assert new.cached == 0
    assert new.distance(old) > 100 * TOLERANCE


def test_pipeline_stages_share_with_two_ranks():
    splits = [("--pp-size", 2), ("--tp-size", 2)]
    with serving("llama", {}, servers=[{"fixed_weights": True}] * 2, splits=splits) as host:
        daemon, stages, ranks = host
        cold = saved(daemon, ranks, prompt(100, 1), 2 * 6)
        warm = stages.generate(prompt(100, 1))
        assert warm.cached == 96, daemon.ctl("doctor").stdout
        assert warm.distance(cold) < TOLERANCE
        check_hit_and_control(daemon, stages, ranks, blocks=2 * 12)


@pytest.mark.parametrize("order", ["layer_first", "page_first", "page_first_direct"])
def test_a_page_is_declared_as_hicache_lays_it_out(order):
    """The CPU's stand-in for HiCache's copies serves only the first order."""
    host = object.__new__(mha.MHATokenToKVPoolHost)
    sizes = {
        "layer_num": 3,
        "size": 16,
        "page_num": 4,
        "page_size": 4,
        "head_num": 2,
        "head_dim": 8,
    }
    vars(host).update(sizes, layout=order, dtype=torch.uint8, device="cpu", pin_memory=False)
    allocate = collections.defaultdict(
        lambda: lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)
    )
    with mock.patch.object(mha, "ALLOC_MEMORY_FUNCS", allocate):
        host._transfer_device = torch.device("cpu")
        host.allocator, host.device_pool = None, SimpleNamespace(device="cpu")
        host.kv_buffer = host.init_kv_buffer()
    dims = {"layer_first": "klthd", "page_first": "ktlhd", "page_first_direct": "kplthd"}[order]
    for dim, weight in {"k": 64, "l": 16, "t": 2, "h": 1}.items():
        shape = [-1 if each == dim else 1 for each in dims]
        index = torch.arange(host.kv_buffer.shape[dims.index(dim)]) % 4
        host.kv_buffer += (weight * index).view(shape).to(torch.uint8)
    packed = np.concatenate([piece[1] for piece in page_views(host)])
    for each in _layout(order, ("keys", "values"), range(3), (4, 2, 8), 0).slices:
        base = 64 * each.name.startswith("values") + 16 * int(each.name[-1])
        for token, head in itertools.product(range(4), range(2)):
            at = each.offset + token * each.row_stride + head * each.unit
            assert set(packed[at : at + each.unit]) == {base + 2 * token + head}
