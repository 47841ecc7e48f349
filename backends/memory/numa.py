"""Which NUMA nodes the arena's pages come from."""

import re
from dataclasses import dataclass
from pathlib import Path

from ucmd import _native

_SYSFS = Path("/sys")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_SETTING = re.compile(r"(bind|interleave):(\d{1,3}(?:-\d{1,3})?(?:,\d{1,3}(?:-\d{1,3})?)*)", re.A)


@dataclass(frozen=True)
class NumaPlacement:
    nodes: tuple[int, ...]
    bound: bool  # Or else interleaved, and free to spill over when a node is full.

    def __str__(self) -> str:
        return f"{'bind' if self.bound else 'interleave'}:{','.join(map(str, self.nodes))}"

    def apply(self, stripe: int) -> None:
        """Steers what the calling thread allocates next.

        The kernel's own interleaving goes by small pages, and would begin every huge page on the
        same node.
        """
        nodes = self.nodes if self.bound else (self.nodes[stripe % len(self.nodes)],)
        _native.allocate_from_nodes(nodes, self.bound)


def choose_placement(setting: str, sysfs: Path = _SYSFS) -> NumaPlacement | None:
    """Reads `auto`, `off`, `bind:NODES` or `interleave:NODES`. None leaves it to the kernel."""
    setting = "".join(setting.lower().split())
    listing = sysfs / "devices/system/node/has_memory"
    with_memory = _parse_nodes(listing.read_text()) if listing.exists() else set()
    if setting in ("auto", "off"):
        near_gpus = _gpu_nodes(sysfs) & with_memory
        chosen = setting == "auto" and len(with_memory) > 1 and near_gpus
        return NumaPlacement(tuple(sorted(near_gpus)), bound=False) if chosen else None
    match = _SETTING.fullmatch(setting)
    if match is None or not (nodes := _parse_nodes(match[2])):
        raise ValueError(f"{setting!r} is not auto, off, or like bind:0 or interleave:0-1")
    if not nodes <= with_memory:
        raise ValueError(
            f"there is no node {min(nodes - with_memory)} with memory; "
            f"this host has {sorted(with_memory)}"
        )
    return NumaPlacement(tuple(sorted(nodes)), bound=match[1] == "bind")


def _parse_nodes(text: str) -> set[int]:
    ranges = [[int(end) for end in part.split("-")] for part in text.strip().split(",")]
    return {node for ends in ranges for node in range(ends[0], ends[-1] + 1)}


def _gpu_nodes(sysfs: Path) -> set[int]:
    return {
        int(node.read_text())
        for node in sysfs.glob("bus/pci/devices/*/numa_node")
        if node.with_name("vendor").read_text().strip() == _NVIDIA
        and node.with_name("class").read_text().startswith(_DISPLAY_CLASS)
    }
