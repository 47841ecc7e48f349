"""The parts of `make bench-serving`. Even its quick run starts six servers, so this starts two."""

import numpy as np
import pytest

from benchmarks.serving import traffic
from benchmarks.serving.__main__ import Benchmark, parse
from benchmarks.serving.client import Reply
from benchmarks.serving.measure import Run, added_share
from benchmarks.serving.model import describe, save_small_llama
from benchmarks.serving.tables import Result, print_results


def test_conversations_across_two_servers_get_every_hit_and_new_prompts_get_none(tmp_path):
    sizes = ["--conversations", "6", "--overflow", "1", "--first-message", "256"]
    options = parse(["--quick", *sizes, "--vllm=--enforce-eager"])
    model = describe(save_small_llama(tmp_path), "float32")
    benchmark = Benchmark(options, model)
    # Each turn goes to the server that did not have the last, so every hit is ucmd's.
    plan = [[first, second._replace(server=1 - first.server)] for first, second in benchmark.plan]
    with benchmark.cache("ucmd") as cache, benchmark.pair(cache) as pair:
        benchmark.warm_up(pair)
        block, pool = (int(pair.setting(name)) for name in ("block_size", "kv_cache_size_tokens"))
        talk = benchmark.measure(pair, plan)
        new = benchmark.measure(pair, benchmark.never_repeating())

    assert pool == pytest.approx(sum(map(traffic.final_tokens, plan)) / 2, abs=2 * block)
    # A reply's last token has no KV.
    possible = [(len(first.message) + first.reply_tokens - 1) // block * block for first, _ in plan]
    assert sorted(reply.cached_tokens for reply in talk.replies) == sorted([0] * 6 + possible)
    assert all(0 < reply.first_token < talk.seconds for reply in talk.replies)
    assert [reply.cached_tokens for reply in new.replies] == [0] * options.concurrency
    assert min(new.server_cpu) > 0
    whole_blocks = sum((reply.prompt_tokens + 1) // block for reply in new.replies)
    assert 0 < new.stored_bytes <= whole_blocks * block * model.token_bytes


def test_the_interval_holds_the_true_cost_19_times_in_20():
    random, held = np.random.default_rng(0), 0
    for _ in range(2000):
        theirs, ours = random.uniform(6, 9, 5) * random.normal([[1], [1.02]], 0.02, (2, 5))
        _, low, high = added_share(ours, theirs)
        held += low < 0.02 < high
    assert held / 2000 == pytest.approx(0.95, abs=0.015)


def test_the_tables_show_the_rounds(capsys):
    def run(cached, cpu=10):
        return Run([Reply(100, cached, [1, 2], 0.5, [0.1])], 4, [cpu, cpu], 0.02, 700)

    ours = Result(run(72), run(0), [(run(0, each), run(0)) for each in (10.1, 10.2, 10.3)])
    print_results(Result(run(8), run(0)), run(80), {"ucmd": ours}, token_bytes=10)
    tables = capsys.readouterr().out
    assert "| ucmd | 72.0% | 0.5 | 500.0 / 500.0 | 100.0 / 100.0 | 20,000.0 + 20.0 |" in tables
    assert "hold everything | 90.0% |" in tables
    assert "nothing repeats | +2.0% (95% interval -0.4% to +4.4%) |" in tables
