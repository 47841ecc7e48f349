"""Weights are identified by what they are, and never by where they are."""

import json
import os
import shutil
import time

import psutil
import pytest
from huggingface_hub import ResolvedRevision

from support.hub import NEW, OLD, download
from ucmd.engine_shims.common.fingerprint import (
    FingerprintError,
    fingerprint,
    fingerprint_in_background,
    require_unchanged,
)

SIZE = 8 << 20


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(SIZE))
    return folder


def flip_a_byte_and_keep_the_time(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size - 1)
        file.write(b"\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


def test_a_copy_is_the_same_model_whatever_lies_beside_it(model):
    copy = shutil.copytree(model, model.with_name("a copy"))
    for name in ("README.md", "tokenizer.json", "optimizer.pt"):
        (copy / name).write_text("unrelated")
    assert fingerprint(copy) == fingerprint_in_background(model).result()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "parts/0.safetensors"])
def test_one_changed_byte_is_another_model(model, name):
    (model / "parts").mkdir()
    (model / "parts/0.safetensors").write_bytes(bytes(100))
    index = {"weight_map": {"embedding": "parts/0.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    before = fingerprint(model)
    flip_a_byte_and_keep_the_time(model / name)
    assert fingerprint(model) != before


def test_every_part_of_a_split_file_counts(tmp_path):
    first, second = (tmp_path / f"model-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_bytes(bytes(10))
    second.write_bytes(bytes(10))
    before = fingerprint(first)
    flip_a_byte_and_keep_the_time(second)
    assert fingerprint(first) != before


def test_weights_are_read_once_until_they_change(model, tmp_path):
    time.sleep(2.1)  # Nothing is remembered of a file that has only just been written.

    def four_ranks():
        assert len({f.result() for f in [fingerprint_in_background(model) for _ in range(4)]}) == 1

    assert SIZE <= bytes_read_by(four_ranks) < 2 * SIZE
    assert bytes_read_by(lambda: fingerprint(model)) < SIZE / 8
    before = fingerprint(model)
    (entry,) = (tmp_path / "cache/ucmd").glob("*/*")
    entry.write_text(entry.read_text()[:20])
    assert fingerprint(model) == before
    flip_a_byte_and_keep_the_time(model / "model.safetensors")
    assert fingerprint(model) != before


def test_it_works_with_nowhere_to_remember(model, monkeypatch):
    expected = fingerprint(model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(model / "config.json"))
    assert fingerprint(model) == expected


@pytest.mark.parametrize("how", ["written", "moved", "linked"])
def test_weights_replaced_while_the_engine_loads_are_not_identified(model, how):
    other, link = shutil.copytree(model, model.with_name("other")), model.with_name("current")
    link.symlink_to(model)
    started = time.time()
    assert fingerprint(link, unchanged_since=started)
    time.sleep(0.05)
    if how == "written":
        flip_a_byte_and_keep_the_time(model / "model.safetensors")
    elif how == "moved":
        shutil.rmtree(model)
        other.rename(model)
    else:
        link.unlink()
        link.symlink_to(other)
    with pytest.raises(FingerprintError, match="changed after the engine began"):
        fingerprint(link, unchanged_since=started)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The default cache, in which `main` is one commit and `next` another."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for branch, commit in (("main", OLD), ("next", NEW)):
        files = {"config.json": b"{}", "model.safetensors": commit.encode()}
        download(tmp_path / "hub", "org/name", commit, files, branch)
    return tmp_path / "hub/models--org--name"


def now():
    """A time that lies between earlier and later changes of files, whose clock is coarse."""
    time.sleep(0.02)
    moment = time.time()
    time.sleep(0.02)
    return moment


def test_a_hub_name_is_its_commit(hub):
    assert fingerprint("org/name", unchanged_since=now()) == f"hub:{OLD}"
    assert fingerprint("org/name", "next") == fingerprint(hub / "snapshots" / NEW) == f"hub:{NEW}"


def test_a_model_that_the_engine_has_just_downloaded_is_its_commit(hub):
    started = now()
    download(hub.parent, "org/new", OLD, {"model.safetensors": b"new"})
    assert fingerprint("org/new", unchanged_since=started) == f"hub:{OLD}"


def test_a_branch_that_moves_while_the_engine_loads_names_no_commit(hub):
    started = now()
    (hub / "refs/main").write_text(NEW)
    with pytest.raises(FingerprintError, match="refs/main' moved after the engine began"):
        fingerprint("org/name", unchanged_since=started)
    with pytest.raises(FingerprintError, match="moved after"):
        require_unchanged("org/name", started)
    assert fingerprint("org/name", ResolvedRevision(OLD), unchanged_since=started) == f"hub:{OLD}"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("how", ["through its link", "by a file", "by a link"])
def test_a_snapshot_with_an_overwritten_file_is_not_its_commit(hub, tmp_path, name, how):
    file, started = hub / "snapshots" / OLD / name, now()
    if how != "through its link":
        file.unlink()
    if how == "by a link":
        file.symlink_to(tmp_path / "tuned")
    file.write_bytes(b"[]")
    assert fingerprint("org/name").startswith("files:")
    with pytest.raises(FingerprintError, match="changed after the engine began"):
        fingerprint("org/name", unchanged_since=started)


def test_a_link_to_another_commits_blob_is_told_by_the_hubs_listing(hub):
    old, new = (hub / "snapshots" / commit / "model.safetensors" for commit in (OLD, NEW))
    (hub / "trees").mkdir()
    listing = {"files": {old.name: {"lfs_sha256": old.readlink().name}}}
    (hub / "trees" / f"{OLD}.json").write_text(json.dumps(listing))
    assert fingerprint("org/name") == f"hub:{OLD}"
    old.unlink()
    old.symlink_to(new.readlink())
    assert fingerprint("org/name").startswith("files:")


def test_weights_may_be_in_another_cache_than_their_configuration(hub, tmp_path):
    download(hub.parent, "org/split", OLD, {"config.json": b"{}"})
    download(tmp_path / "downloads", "org/split", OLD, {"model.safetensors": b"weights"})
    assert fingerprint("org/split", hub_cache=str(tmp_path / "downloads")) == f"hub:{OLD}"


def test_what_cannot_be_identified_says_why(model):
    for name in ("org/never-downloaded", "/no/such/folder", "s3://bucket/model"):
        with pytest.raises(FingerprintError, match="neither a path nor"):
            fingerprint_in_background(name).result()
    (model / "model.safetensors").unlink()
    with pytest.raises(FingerprintError, match="no weights file"):
        fingerprint(model)
