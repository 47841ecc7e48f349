"""`ucmctl simulate`, from a trace file to its table."""

import codecs
import gzip
import itertools
import json
import random
import sys

import pytest
from typer.testing import CliRunner

from support.daemon import UCMCTL, run
from support.traffic import Traffic, unique_blocks, write_trace
from ucmd.ctl.main import app
from ucmd.ctl.simulate.model_size import model_size

REQUESTS = Traffic().mixed(3)
LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.jsonl", REQUESTS)


def simulate(*arguments):
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(*arguments):
    return json.loads(simulate(*arguments, "--json"))


def test_json_has_a_row_for_each_policy_and_capacity(tmp_path):
    prompts = [1, 2, 3], [4, 5], [1, 2, 6], [7, 8]
    path = write_trace(tmp_path / "t", [{"hash_ids": each} for each in prompts])
    done = run([*UCMCTL, "simulate", path, "--capacity", "40%,8", "--policy", "lru,opt", "--json"])
    assert json.loads(done.stdout) == [
        {"policy": "lru", "capacity_blocks": 3, "hit_ratio": 0.1},
        {"policy": "lru", "capacity_blocks": 8, "hit_ratio": 0.2},
        {"policy": "opt", "capacity_blocks": 3, "hit_ratio": 0.2},
        {"policy": "opt", "capacity_blocks": 8, "hit_ratio": 0.2},
    ]
    assert "Replaying opt at 8 (4 of 4)" in done.stderr


def test_the_table_has_the_same_ratios_and_the_gap_closed(trace):
    table = simulate(trace)
    for row in rows(trace):
        assert f"{row['hit_ratio']:.2%}" in table
    assert f"{unique_blocks(REQUESTS):,} of them unique" in table
    gaps = next(line for line in table.splitlines() if "Gap closed" in line).split("|")
    assert [gaps[3].strip(), gaps[5].strip()] == ["0.0%", "100.0%"]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\t\r\n"),
        lambda data: data.rstrip(),
        lambda data: gzip.compress(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n")),
    ],
    ids=["crlf", "bom", "blank lines", "no last newline", "all, gzipped"],
)
def test_the_form_of_a_file_does_not_change_the_result(trace, rewrite):
    clean = rows(trace)
    trace.write_bytes(rewrite(trace.read_bytes()))
    assert rows(trace) == clean


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"hash_ids": [1, 2', "not JSON"),
        (b"\xff\xfe", "not JSON"),
        (b"[", "one request to a line"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"timestamp": 3}', "needs hash_ids"),
        (b'{"hash_ids": [1, "2"]}', "'2', which is not an integer"),
        (b'{"hash_ids": [1], "timestamp": NaN}', "timestamp must be"),
        (b'{"hash_ids": [1], "task": 5}', "task must be"),
        (b'{"hash_ids": [1], "decoded_blocks": 2}', "decoded_blocks must be"),
        (b'{"hash_ids": [1], "block_bytes": 64}', "on every line or on none"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="nesting"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(trace, line, problem):
    trace.write_bytes(b'{"hash_ids": [1]}\r\n\r\n' + line + b"\r\n")
    with pytest.raises(ValueError, match=f"trace.jsonl, line 3: .*{problem}"):
        simulate(trace)


def test_an_error_is_one_line_and_a_failure(trace):
    trace.write_bytes(gzip.compress(trace.read_bytes())[:-100])
    done = run([*UCMCTL, "simulate", trace])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "the gzip data is damaged after line" in done.stderr


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--capacity", "1G"], "needs --model or --block-size"),
        (["--capacity", "0.001%"], "less than one block"),
        (["--capacity", "-5"], "'-5' is not a share"),
        (["--policy", "fifo"], "'fifo' is not one of lru"),
        (["--model", "nowhere/config.json"], "No such file"),
        (["--plot", "plot.bmp"], "must end in one of"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(trace, flags, problem):
    with pytest.raises(ValueError, match=problem):
        simulate(trace, *flags)


def test_a_capacity_far_beyond_the_trace_misses_only_new_blocks(trace):
    requested = sum(len(each["hash_ids"]) for each in REQUESTS)
    for row in rows(trace, "--capacity", 10**12):
        assert row["hit_ratio"] == pytest.approx(1 - unique_blocks(REQUESTS) / requested)


@pytest.mark.parametrize(
    ("config", "token_bytes"),
    [
        (LLAMA, 512 << 10),
        ({**LLAMA, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}, 128 << 10),
        ({"text_config": {**LLAMA, "head_dim": 64}, "dtype": "float32"}, 512 << 10),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 70_656),
    ],
)
def test_a_model_turns_bytes_into_blocks(trace, config, token_bytes):
    trace.with_name("config.json").write_text(json.dumps(config))
    (row,) = rows(trace, "--model", trace.parent, "--capacity", "16 GiB", "--policy", "lru")
    assert row["capacity_blocks"] == (16 << 30) // (512 * token_bytes)
    (same,) = rows(trace, "--capacity", row["capacity_blocks"], "--policy", "lru")
    assert row["hit_ratio"] == same["hit_ratio"]


def test_a_trace_may_give_blocks_of_several_sizes(tmp_path):
    small = {"hash_ids": [1, 2, 3, 4], "block_bytes": 1 << 20}
    path = write_trace(tmp_path / "t", [small, {"hash_ids": [5], "block_bytes": 6 << 20}, small])
    ratios = [row["hit_ratio"] for row in rows(path, "--capacity", "7M,10M", "--policy", "lru")]
    assert ratios == [1 / 9, 4 / 9]


def test_the_plot_has_a_line_for_each_policy(trace):
    plot = trace.with_name("plot.svg")
    simulate(trace, "--policy", "arc,opt", "--plot", plot)
    assert all(f"<!-- {label} -->" in plot.read_text() for label in ("arc", "opt", trace.name))


@pytest.mark.parametrize(
    ("lengths", "flags", "block_tokens"),
    [
        ((640, 630, 655), [], 16),
        ((20_000, 20_480, 20_900), [], 512),
        ((640, 5000, 90_000), [], 512),
        ((640, 630, 655), ["--block-tokens", 48], 48),
    ],
)
def test_a_blocks_length_follows_from_the_prompts_lengths(tmp_path, lengths, flags, block_tokens):
    requests = [{"input_length": tokens, "hash_ids": [*range(40)]} for tokens in lengths]
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    path = write_trace(tmp_path / "t", requests)
    (row,) = rows(path, "--model", tmp_path, "--capacity", "1G", "--policy", "lru", *flags)
    assert row["capacity_blocks"] == (1 << 30) // (block_tokens * 512 << 10)


def test_a_sessions_turns_may_list_only_their_new_blocks(tmp_path):
    first = [{"session_id": name, "hash_ids": [at, at + 1]} for name, at in (("a", 0), ("b", 10))]
    for later in ([2], [12], [3]), ([0, 1, 2], [10, 11, 12], [0, 1, 2, 3]):
        pairs = zip("aba", later, strict=True)
        turns = [{"session_id": name, "delay": 9.5, "hash_ids": ids} for name, ids in pairs]
        (row,) = rows(write_trace(tmp_path / "t", first + turns), "--capacity=99", "--policy=lru")
        assert row["hit_ratio"] == 7 / 14


def test_blocks_are_rounded_up_to_pages(trace):
    flags = "--block-size", "20000", "--capacity", "1M", "--policy", "lru"
    assert rows(trace, *flags)[0]["capacity_blocks"] == 32
    assert rows(trace, *flags, "--page-size", "4K")[0]["capacity_blocks"] == 51


def test_the_engines_caches_take_the_hits_that_they_can(tmp_path):
    path = write_trace(tmp_path / "t", [{"hash_ids": [1, 2, 3, 4]}] * 4)

    def ratios(*flags):
        (row,) = rows(path, "--capacity", 4, "--policy", "lru", *flags)
        return row.get("engine_hit_ratio", 0), row["hit_ratio"]

    assert ratios() == (0, 12 / 16)
    assert ratios("--engine-cache", 4) == (12 / 16, 0)
    assert ratios("--engine-cache", 4, "--engines", 2) == (8 / 16, 4 / 8)
    assert ratios("--warm-up", "25%") == (0, 1)
    write_trace(path, [{"hash_ids": [1, 2, 3, 4], "engine_blocks": n} for n in (0, 3)])
    assert (ratios(), ratios("--engine-cache", 0)) == ((3 / 8, 1 / 5), (0, 4 / 8))


@pytest.mark.parametrize("policy", ["lru", "adaptive", "opt"])
def test_an_ssd_hits_about_as_dram_of_its_size_would(trace, policy):
    flags = trace, "--block-size", "1M", "--policy", policy, "--no-decline-stores", "--capacity"
    size = unique_blocks(REQUESTS) // 4
    small, large = (row["hit_ratio"] for row in rows(*flags, f"{size // 8},{size}"))
    (both,) = rows(*flags, size // 8, "--ssd", f"{size}M")
    assert small + 0.02 < both["hit_ratio"] == pytest.approx(large, abs=0.03)


def test_a_hit_needs_its_windows_and_they_take_room(tmp_path):
    sliding = {"model_type": "gemma3_text", "num_hidden_layers": 12, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps(sliding))
    prompts = [[*range(at, at + 8)] for at in range(0, 80, 8)] * 3
    path = write_trace(tmp_path / "t", [{"hash_ids": each} for each in prompts])
    flags = path, "--model", tmp_path, "--policy", "lru", "--capacity"
    few, many = rows(*flags, "80,480")
    assert few["hit_ratio"] < 0.1
    assert many["hit_ratio"] == 2 / 3


@pytest.mark.parametrize("window", [1, 2])
def test_the_policy_learns_from_windows_that_it_evicted_too_soon(tmp_path, window):
    choose, prompts, ids = random.Random(0), [], itertools.count()
    for _ in range(1000):
        fitting = [each for each in prompts[-24:] if len(each) < 8]
        head = choose.choice(fitting) if fitting and choose.random() < 0.7 else []
        prompts.append(head + [next(ids) for _ in range(choose.randint(1, 2))])
    sizes = {"block_bytes": 2 << 16, "groups": [[window, [1 << 16]], [0, [1 << 16]]]}
    path = write_trace(tmp_path / "t", [{"hash_ids": each, **sizes} for each in prompts])
    lru, adaptive = rows(path, "--policy", "lru,adaptive", "--capacity", "2M")
    # This traffic is LRU's best case. A policy that gives up on windows hits next to nothing.
    assert adaptive["hit_ratio"] > 0.7 * lru["hit_ratio"] > 0.1


@pytest.mark.parametrize(
    ("config", "token_bytes", "state_bytes"),
    [
        ({"model_type": "gpt2"}, {0: 36_864}, 0),
        ({"model_type": "qwen3_next"}, {0: 24_576}, 36 * 2 * (3 * 8192 + 32 * 128 * 128)),
        (
            {
                "model_type": "nemotron_h",
                "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
                "num_key_value_heads": 2,
                "mamba_num_heads": 64,
            },
            {0: 6144},
            23 * (2 * 3 * 6144 + 4 * 64 * 64 * 128),
        ),
        ({"model_type": "gpt_oss", "num_hidden_layers": 24}, {0: 24_576, 128: 24_576}, 0),
        ({"model_type": "mistral"}, {4096: 131_072}, 0),
    ],
)
def test_a_models_class_says_what_its_layers_are(tmp_path, config, token_bytes, state_bytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert model_size(str(tmp_path)) == (token_bytes, state_bytes)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"model_type": "deepseek_v32"}, "it has index_"),
        ({"model_type": "t5"}, "it has is_encoder_decoder"),
        ({**LLAMA, "model_type": "new", "sliding_window": 128}, "it has sliding_window"),
        ({**LLAMA, "layer_types": ["novel"]}, "it has layer_types"),
        ({**LLAMA, "dtype": "int3"}, "dtype 'int3' is not known"),
    ],
)
def test_a_model_that_is_not_understood_is_refused(tmp_path, config, problem):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=problem):
        model_size(str(tmp_path))


def test_a_plain_model_needs_no_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    qwen = {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 32768}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | qwen | {"max_window_layers": 28}))
    assert model_size(str(tmp_path)) == ({0: 512 << 10}, 0)


@pytest.mark.parametrize(
    "rewrite",
    [
        json.dumps,
        lambda requests: json.dumps(requests, indent=2),
        lambda requests: "\n".join(
            json.dumps(
                each
                | {"hash_ids": list(map(float, each["hash_ids"]))}
                | {"timestamp": str(each.get("timestamp", 0)) if number % 2 else None}
            )
            for number, each in enumerate(requests)
        ),
    ],
    ids=["an array", "indented", "floats and quotes"],
)
def test_an_exported_trace_gives_the_same_result(trace, rewrite):
    clean = rows(trace)
    trace.write_text(rewrite(REQUESTS))
    assert rows(trace) == clean


def test_a_folder_of_conversations_runs_side_by_side(tmp_path):
    subagent = {"type": "subagent", "t": 1, "requests": [{"t": 2, "hash_ids": [1, 7]}]}
    turns = [{"t": 0, "in": 128, "hash_ids": [1, 2]}, subagent, {"t": 9, "hash_ids": [1, 2, 3]}]
    for name in "ab":
        whole = {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": turns}
        (tmp_path / f"{name}.json").write_text(json.dumps(whole, indent=1))
    small, large = rows(tmp_path, "--capacity", "2,99", "--policy", "lru")
    assert (small["hit_ratio"], large["hit_ratio"]) == (0, 6 / 14)


def test_a_tiny_trace_needs_no_flag_and_a_huge_one_is_refused(tmp_path, trace, monkeypatch):
    tiny = write_trace(tmp_path / "t", [{"hash_ids": [1, 2]}] * 3)
    assert "3 requests" in simulate(tiny)
    monkeypatch.setattr("ucmd.backends.memory.host_memory.available_bytes", lambda: 100_000)
    with pytest.raises(ValueError, match="free memory; give a shorter part"):
        simulate(trace)


def test_it_ends_by_saying_where_more_dram_stops_paying(tmp_path):
    prompts = [[*range(at, at + 10)] for at in range(0, 100, 10)] * 5
    path = write_trace(tmp_path / "t", [{"hash_ids": each} for each in prompts])

    def advice(capacities):
        return simulate(path, "--block-size=1M", "--capacity", capacities).splitlines()[-1]

    assert advice("20,100,400").startswith("More DRAM stops paying at about 100 MiB")
    assert advice("10,20").startswith("More DRAM still pays at 20 MiB")
    assert "kept everything would hit 80.0%" in advice("10")
