"""What a server's process costs."""

from pathlib import Path

import psutil

from ucmd.ipc.wire import control


def daemon_process(socket: Path) -> psutil.Process:
    return psutil.Process(control.ask(socket, "ping")["pid"])


def cpu_seconds(process: psutil.Process) -> float:
    """From the scheduler's count of nanoseconds, since clock ticks are too coarse for this."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
