"""The package works once installed outside the checkout, however it got there.

Each way of installing uses another Python, so that covering those costs no further build.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.host import NOBODY, as_root

pytestmark = pytest.mark.timeout(1200)

CHECKOUT = Path(__file__).parents[2]
AS_ORDINARY_USER = "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"

ENGINE = """
import sys
import numpy as np
from ucmd import Client, block_hashes

blocks = np.random.default_rng(0).random((4, 8, 16, 64))
pool = blocks if sys.argv[1] == "store" else np.zeros_like(blocks)
keys = block_hashes(range(8 * 16), 16)
with Client(required=True) as client:
    kv = client.register("model@1", list(pool), block_tokens=16)
    print(kv.lookup(keys), getattr(kv, sys.argv[1])(keys, range(8)).wait(), (pool == blocks).all())
"""

INVENTORY = """
import importlib.metadata, importlib.util, json
import ucmd._native

print(json.dumps({
    "files": [str(file) for file in importlib.metadata.files("ucmd")],
    "location": ucmd.__file__,
    "native": ucmd._native.__file__,
    "torch": bool(importlib.util.find_spec("torch")),
}))
"""


def output_of(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        capture_output=True,
        text=True,
        umask=0o022,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Installation:
    """A fresh virtual environment, whose commands run far from the checkout."""

    def __init__(self, home, python, source, pip_cache):
        self.home = home
        output_of(python, "-m", "venv", "--without-pip", home, cwd=home.parent)
        pip = sys.executable, "-m", "pip", "--python", self.script("python"), "install", source
        # Optimising is most of a build's time, and no part of what is tested here.
        output_of(*pip, cwd=home, PIP_CACHE_DIR=pip_cache, SKBUILD_CMAKE_BUILD_TYPE="None")

    def script(self, name):
        return self.home / "bin" / name

    def run(self, name, *arguments, **variables):
        return output_of(self.script(name), *arguments, cwd=self.home, **variables)

    def inventory(self):
        return json.loads(self.run("python", "-c", INVENTORY))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed or not, as a repository of one commit."""
    home = tmp_path_factory.mktemp("repository")
    listing = output_of("git", "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(None, listing.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, home / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        output_of(*git, *step, cwd=home)
    return home


@pytest.fixture(scope="module")
def pip_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("pip-cache")


@pytest.fixture(scope="module")
def homes():
    """A folder that every user may enter, as pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="ucmd-installed-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def conda_python(homes):
    """It is built for an old C library, so it lacks os.memfd_create and the like. So does uv's."""
    create = "micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"
    output_of(*create, "--prefix", homes / "conda", "python=3.12", cwd=homes)
    return homes / "conda/bin/python"


@pytest.fixture(scope="module")
def git_url(repository):
    """Given the commit and the name, pip reuses its wheel for another Python of that version."""
    commit = output_of("git", "rev-parse", "HEAD", cwd=repository).strip()
    return f"git+{repository.as_uri()}@{commit}#egg=ucmd"


@pytest.fixture(scope="module")
def from_git(git_url, homes, pip_cache):
    return Installation(homes / "git", sys.executable, git_url, pip_cache / "git")


@pytest.fixture(scope="module")
def on_debian(git_url, homes, pip_cache):
    return Installation(homes / "debian", "/usr/bin/python3", git_url, pip_cache / "git")


@pytest.fixture(scope="module")
def from_sdist(repository, homes, conda_python, pip_cache):
    build = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", homes / "dist"]
    output_of(*build, cwd=repository)
    (sdist,) = (homes / "dist").glob("*.tar.gz")
    return Installation(homes / "sdist", conda_python, sdist, pip_cache / "sdist")


@pytest.fixture(scope="module")
def from_wheel(from_sdist, homes, conda_python, pip_cache):
    """The wheel that pip built from the sdist, as a release's is. That saves a third build."""
    (wheel,) = (pip_cache / "sdist").rglob("ucmd-*.whl")
    return Installation(homes / "wheel", conda_python, wheel, pip_cache / "sdist")


@pytest.fixture(params=["from_sdist", "from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A seeded Llama with one token for each byte."""
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: number for number, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_only_the_package_ucmd_is_installed_and_all_of_it(installed, repository):
    files = [Path(name) for name in installed.inventory()["files"]]
    scripts = {file.name for file in files if file.parts[0] == ".."}
    assert scripts == {"ucmd", "ucmctl"}
    tops = {file.parts[0] for file in files} - {".."}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"ucmd"}
    sources = {
        Path(folder, name).relative_to(repository)
        for folder, _, names in os.walk(repository / "ucmd", followlinks=True)
        for name in names
    }
    assert Path("ucmd/ipc/client/client.py") in sources
    assert Path("ucmd/systemd/ucmd.service") in sources
    assert sources <= set(files)


@as_root
@pytest.mark.parametrize("installed", ["from_sdist", "from_wheel", "on_debian"], indirect=True)
def test_an_ordinary_users_numpy_processes_share_blocks(installed, directory, drive, cleanups):
    assert not installed.inventory()["torch"]
    for folder in (directory, drive):
        os.chown(folder, NOBODY, NOBODY)
    user = *AS_ORDINARY_USER, "env", f"HOME={directory}", f"XDG_RUNTIME_DIR={directory}"

    def run(name, *arguments):
        return output_of(*user, installed.script(name), *arguments, cwd=directory)

    command = [*user, installed.script("ucmd"), "--dram=16M", f"--ssd={drive}:4M"]
    daemon = cleanups.enter_context(subprocess.Popen(command, cwd=directory))
    cleanups.callback(daemon.terminate)
    run("ucmctl", "ping", "--wait", "20")

    assert run("python", "-c", ENGINE, "store") == "0 8 True\n"
    assert run("python", "-c", ENGINE, "load") == "8 8 True\n"
    assert "has 8 blocks" in run("ucmctl", "flush")
    assert json.loads(run("ucmctl", "stats", "--json"))["dram"]["blocks"] == 8
    assert "A block was stored and loaded" in run("ucmctl", "doctor")
    daemon.terminate()
    assert daemon.wait(30) == 0


def test_the_demo_reuses_a_prefix(from_git, tiny_model, cleanups):
    installed = from_git  # The first test shows that the others have the same files.
    # A folder named in a .pth file comes last, and its own .pth files, which lead to the
    # checkout, are not read.
    (packages,) = installed.home.glob("lib/python*/site-packages")
    borrowed = packages / "borrowed.pth"
    borrowed.write_text(str(Path(importlib.util.find_spec("torch").origin).parents[1]))
    cleanups.callback(borrowed.unlink)
    inventory = installed.inventory()
    assert Path(inventory["location"]).is_relative_to(packages)
    assert Path(inventory["native"]).is_relative_to(packages)

    report = installed.run("ucmctl", "demo", "--model", tiny_model, "--tokens", "512")
    assert "The outputs agree" in report
