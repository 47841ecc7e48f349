"""One engine on two hosts, which are network namespaces with a daemon each."""

import contextlib
import json
import signal
import threading
import time

import pytest

from engines.vllm.engine import TOLERANCE, agree, connector, counters, generate, reset
from engines.vllm.host import Host
from engines.vllm.models import save_model
from support.daemon import eventually
from support.network import linked_hosts

SIZE = 32


class Cluster(contextlib.ExitStack):
    def __init__(self, parallelism):
        super().__init__()
        networks = self.enter_context(linked_hosts())
        self.hosts = [self.enter_context(Host()) for _ in networks]
        # With two stages, each host has one of this model's two groups.
        model = save_model("sliding-window", self.hosts[0].directory / "model", sliding_window=40)
        self.engine, _ = [
            host.launch(
                model,
                network=network,
                env={"VLLM_HOST_IP": network.address, "GLOO_SOCKET_IFNAME": network.interface},
                block_size=SIZE,
                kv_transfer_config=connector(fixed_weights=True),  # So a reset keeps ucmd's blocks.
                distributed_executor_backend="mp",
                master_addr=networks[0].address,
                nnodes=2,
                node_rank=rank,
                **{parallelism: 2},
            )
            for rank, (host, network) in enumerate(zip(self.hosts, networks, strict=True))
        ]
        self.engine.wait_until_started()

    def ask(self, prompt):
        self.engine.call(reset)
        return self.engine.ask(prompt)


@pytest.fixture(scope="module", params=["tensor_parallel_size", "pipeline_parallel_size"])
def cluster(request):
    with Cluster(request.param) as cluster:
        yield cluster


def test_each_host_keeps_its_own_shard_and_a_hit_needs_both(cluster, fresh):
    prompt = fresh(20 * SIZE + 9)
    cold, warm = cluster.ask(prompt), cluster.ask(prompt)
    assert (cold.cached, warm.cached) == (0, 20 * SIZE)
    assert agree(warm, cold)
    spaces = [host.daemon.stats()["namespaces"] for host in cluster.hosts]
    names = [list(json.loads(space["description"])["shards"]) for (space,) in spaces]
    assert [len(each) for each in names] == [1, 1]
    assert names[0] != names[1]

    parting = prompt[: 7 * SIZE] + fresh(9)  # The nearest window ends after 4 blocks.
    warm = cluster.ask(parting)
    assert warm.cached == 4 * SIZE
    assert agree(warm, cluster.engine.ask_cold(parting))

    cluster.hosts[1].zero_every_block()
    assert not agree(cluster.ask(prompt), cold, 100 * TOLERANCE)


@pytest.mark.parametrize("loser", [0, 1])
def test_what_one_host_has_lost_is_not_offered_and_is_saved_again(cluster, fresh, loser):
    prompt = fresh(4 * SIZE + 9)
    cold = cluster.ask(prompt)
    failures = cluster.engine.call(counters)["vllm:ucmd_failed_loads"]
    assert cluster.hosts[loser].daemon.ctl("purge", "--all").returncode == 0
    assert [cluster.ask(prompt).cached for _ in range(2)] == [0, 4 * SIZE]
    assert agree(cluster.ask(prompt), cold)
    assert cluster.engine.call(counters)["vllm:ucmd_failed_loads"] == failures


def test_killing_the_other_hosts_daemon_under_load_changes_no_reply(cluster, fresh):
    daemon, prompts = cluster.hosts[1].daemon, [fresh(3 * SIZE + 9) for _ in range(4)]
    cold = cluster.engine.call(generate, prompts)

    def disturb():
        for number in (signal.SIGKILL, signal.SIGTERM):
            time.sleep(1)
            daemon.end(number)
            time.sleep(1)
            daemon.start()

    faults, cached = threading.Thread(target=disturb), set()
    eventually(lambda: cluster.ask(prompts[0]).cached == 3 * SIZE, 60)
    faults.start()
    try:
        for _ in range(500):
            cluster.ask(fresh(9))
            replies = cluster.engine.call(generate, prompts)
            assert all(map(agree, replies, cold))
            cached |= {reply.cached for reply in replies}
            if not faults.is_alive():
                break
    finally:
        faults.join()
    assert 0 in cached
    eventually(lambda: cluster.ask(prompts[0]).cached == 3 * SIZE, 60)


def scale_weights_on_the_first_rank(worker):
    if worker.rank == 0:
        for parameter in worker.get_model().parameters():
            parameter.data.mul_(1.1)


def change_the_first_host(llm):
    llm.collective_rpc(scale_weights_on_the_first_rank)


def test_a_change_of_weights_on_one_host_stops_the_others_saves(cluster, fresh):
    cluster.ask(fresh(9))
    before = cluster.hosts[1].traffic("stored_blocks")
    cluster.engine.call(change_the_first_host)
    cluster.engine.ask(fresh(4 * SIZE + 9))
    assert cluster.hosts[1].traffic("stored_blocks") == before
