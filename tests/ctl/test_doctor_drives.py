"""`ucmctl doctor` fails, with the fix, for a drive that cannot be used."""

import json
import os

from support.host import AS_NOBODY, NOBODY, as_root


@as_root
def test_each_unusable_drive_is_an_error_with_its_own_fix(start_daemon, directory):
    os.chown(directory, NOBODY, NOBODY)
    for name in ("roots", "small", "good"):
        (directory / name).mkdir(0o755)
    for name in ("small", "good"):
        os.chown(directory / name, NOBODY, NOBODY)
    sizes = {"missing": "1M", "roots": "1M", "small": "15T", "good": "1M"}
    flags = (f"--ssd={directory / name}:{size}" for name, size in sizes.items())
    daemon = start_daemon(*flags, "--no-lock", prefix=AS_NOBODY)
    finished = daemon.ctl("doctor", "--json")
    assert finished.returncode == 1
    errors = [each for each in json.loads(finished.stdout) if each["level"] == "error"]
    fixes = {"missing": "mkdir", "roots": "chown", "small": "Lower its size"}
    for error, (name, fix) in zip(errors, fixes.items(), strict=True):
        assert error["text"].startswith(f"{directory / name} is failed")
        assert fix in error["fix"]
