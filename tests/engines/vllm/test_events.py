"""A subscriber to each of two engines' KV events rebuilds what their daemon holds."""

import asyncio
import contextlib

import pytest
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed import kv_events

from engines.vllm.engine import connector, reset
from engines.vllm.host import Host
from engines.vllm.models import save_model
from support.config_file import ConfigFile
from support.daemon import eventually
from support.router import Subscriber, prefixes_of

BLOCK = 128


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    file = ConfigFile(folder / "ucmd.toml", dram="64M", policy="lru")
    with Host(None, ["--config", file.path]) as host:
        model = save_model("full", folder / "model")
        routers = [host.enter_context(contextlib.closing(Subscriber(kv_events))) for _ in range(2)]
        engines = [
            host.launch(
                model,
                kv_transfer_config=connector(fixed_weights=True),
                kv_events_config=KVEventsConfig(True, "zmq", router.endpoint),
            )
            for router in routers
        ]
        for engine in engines:
            engine.wait_until_started().ask([1] * 8)
        yield file, host, engines, routers


@pytest.fixture(autouse=True)
def emptied(fleet):
    _, host, _, routers = fleet
    assert host.daemon.ctl("purge", "--all").returncode == 0
    believe(routers, set())


def believe(routers, prefixes, medium="CPU"):
    eventually(lambda: all(router.prefixes(medium) == prefixes for router in routers), 30)


def stored(engine, prompt, **options):
    reply = engine.ask(prompt, **options)
    return prefixes_of(prompt + reply.tokens[:-1], BLOCK)


def set_round(llm, seconds):
    from ucmd.engine_shims.common.events import publisher

    publisher._ROUND_SECONDS = seconds


@pytest.mark.every_release
def test_both_streams_follow_stores_evictions_a_purge_and_restarts(fleet, fresh):
    file, host, (first, second), routers = fleet
    daemon, head = host.daemon, fresh(300)
    held = stored(first, head + fresh(200), new_tokens=20) | stored(second, head + fresh(400))
    assert len(held) == daemon.dram()["blocks"] == 7
    believe(routers, held)
    assert routers[0].prefixes("GPU") < held  # The engine's own events have the same hashes.

    (drive := host.directory / "drive").mkdir()
    file.reload(daemon, ssd=[f"{drive}:64M"])
    latest = stored(first, fresh(1990))
    daemon.flush()
    believe(routers, held | latest, "STORAGE")
    file.reload(daemon, dram="2M")  # Both engines are idle.
    assert daemon.dram()["blocks"] == 16
    believe(routers, latest | {tuple(head[:BLOCK])})

    daemon.crash_and_restart()
    eventually(lambda: len(daemon.stats()["clients"]) == 4)
    believe(routers, latest | {tuple(head[:BLOCK])})
    daemon.end()
    daemon.start()
    believe(routers, set())
    believe(routers, held | latest, "STORAGE")
    assert daemon.ctl("purge", "--all").returncode == 0
    believe(routers, set(), "STORAGE")
    file.reload(daemon, dram="64M", ssd=None)
    eventually(lambda: len(daemon.stats()["clients"]) == 4)


@pytest.mark.every_release
def test_a_salted_prompt_is_told_of_only_by_its_own_engine(fleet, fresh):
    _, host, (first, _), routers = fleet
    salted = stored(first, fresh(300), salt="alice")
    plain = stored(first, fresh(300))
    believe(routers[:1], salted | plain)
    believe(routers[1:], plain)
    keys = [e.extra_keys for e in routers[0].events if "alice" in str(getattr(e, "extra_keys", ""))]
    assert len(keys) >= 2
    assert keys[0] == keys[-1]  # As vLLM gives them for the GPU.
    assert host.daemon.ctl("purge", "--salt", "alice").returncode == 0
    believe(routers, plain)


@pytest.mark.every_release
def test_the_blocks_return_after_the_engine_has_cleared_its_own_cache(fleet, fresh):
    _, _, (first, _), (router, _) = fleet
    believe([router], held := stored(first, fresh(300)))
    first.call(reset)
    first.ask(fresh(8))
    eventually(lambda: not router.prefixes("GPU"))
    believe([router], held)


@pytest.mark.every_release
def test_a_router_that_missed_events_heals(fleet, fresh):
    _, host, (first, _), (router, other) = fleet
    believe([router], stored(first, fresh(300)))
    router.is_deaf = True
    assert host.daemon.ctl("purge", "--all").returncode == 0
    believe([other], held := stored(first, fresh(300)))
    router.is_deaf = False
    assert router.prefixes("CPU") != held
    first.call(set_round, 1)
    believe([router], held)
    first.call(set_round, 60)


def test_dynamos_indexer_credits_an_engine_with_what_another_stored(fleet, fresh, cleanups):
    from dynamo._core import SelectionService

    file, host, (first, _), (_, router) = fleet
    stream = cleanups.enter_context(zmq.Context.instance().socket(zmq.XPUB))
    endpoint = f"tcp://127.0.0.1:{stream.bind_to_random_port('tcp://127.0.0.1')}"
    dynamo, prompt = SelectionService(indexer_threads=1), fresh(700)
    cleanups.callback(dynamo.shutdown)

    async def ask(method, **request):
        return await method({"model_name": "m", **request})

    def blocks():
        (worker,) = asyncio.run(ask(dynamo.overlap_scores, token_ids=prompt))["workers"]
        return [worker[f"{tier}_blocks"] for tier in ("device", "host_pinned", "disk")]

    worker = {"worker_id": 1, "block_size": BLOCK, "max_num_batched_tokens": 2048}
    addresses = {"endpoint": "http://127.0.0.1:1", "kv_events_endpoint": endpoint}
    asyncio.run(ask(dynamo.upsert_worker, **worker, **addresses))
    assert stream.poll(30_000)  # It has subscribed.
    router.forward_to = stream
    cleanups.callback(setattr, router, "forward_to", None)
    first.ask(prompt)
    eventually(lambda: blocks() == [0, 5, 5])  # Each tier's count includes those above it.
    (drive := host.directory / "another drive").mkdir()
    file.reload(host.daemon, ssd=[f"{drive}:64M"])
    host.daemon.flush()
    host.daemon.end()
    host.daemon.start()
    eventually(lambda: blocks() == [0, 0, 5], 30)
    assert host.daemon.ctl("purge", "--all").returncode == 0
    eventually(lambda: blocks() == [0, 0, 0])
