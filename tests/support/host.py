"""Command prefixes that run a program with less than the host has."""

import os

import pytest

from support.daemon import UCMD, run

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to take privileges away")

NOBODY = 65534
# The capability lets it run a Python that lives in root's home.
_AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}"]
_AS_NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
AS_NOBODY = [*_AS_NOBODY, "--clear-groups"]


def as_nobody_in(group):
    return [*_AS_NOBODY, f"--groups={group}"]


def after(setup, *namespaces):
    return ["unshare", *namespaces, "sh", "-ec", f'{setup}; exec "$@"', "sh"]


def with_shm(size):
    return after(f"mount -t tmpfs -o size={size} tmpfs /dev/shm", "--mount")


def refusal(directory, *flags, prefix=()):
    """The one line with which a daemon refuses to start."""
    finished = run([*prefix, *UCMD, "--socket", directory / "refused.sock", *flags])
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    return line
