"""`ucmctl install-service`: puts the systemd units in place, for this installation of ucmd."""

import sys
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from ucmd.ipc.text import printable

_SETTINGS = "ucmd.toml"
_PLACES = {
    "ucmd.service": "etc/systemd/system/ucmd.service",
    "ucmd.socket": "etc/systemd/system/ucmd.socket",
    "ucmd.sysusers": "etc/sysusers.d/ucmd.conf",
    _SETTINGS: "etc/ucmd/ucmd.toml",
}


def install_service(
    root: Annotated[
        Path, typer.Option(metavar="DIR", help="Install under this directory, as for a package.")
    ] = Path("/"),
) -> None:
    """Install the systemd units, the service's user and an example configuration."""
    for name, place in _PLACES.items():
        target = root / place
        if name == _SETTINGS and target.exists():
            print(printable(f"Kept {target}"))
            continue
        text = (resources.files("ucmd") / "systemd" / name).read_text()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text.replace("@PYTHON@", _unit_word(sys.executable)))
        except PermissionError:
            raise PermissionError(f"cannot write {target}; run this as root") from None
        # The service's user reads its settings, whatever root's umask is.
        target.parent.chmod(target.parent.stat().st_mode | 0o055)
        target.chmod(0o644)
        print(printable(f"Wrote {target}"))
    if closed := _closed_directory():
        print(printable(f"The user ucmd cannot enter {closed}: install ucmd elsewhere, like /opt."))
    print("Now run: systemd-sysusers && systemctl daemon-reload && systemctl enable --now ucmd")


def _unit_word(path: str) -> str:
    return '"' + path.replace("%", "%%") + '"'


def _closed_directory() -> Path | None:
    needed = Path(sys.executable), Path(sys.executable).resolve(), Path(__file__)
    parents = (parent for path in needed for parent in path.parents)
    return next((parent for parent in parents if not parent.stat().st_mode & 0o001), None)
