"""The steps of `make test-gpu`. Time on a GPU is scarce, so each runs whatever failed before it.

Usage: python -m gpu.steps [PYTEST ARGUMENTS], with the steps' names in STEPS, or none for all.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from gpu.double.build import build_double

_CLEAN_UP_SECONDS = 10


class Step(NamedTuple):
    name: str
    seconds: float  # After that it counts as hung.
    command: list[str]


def run_steps(steps, env=None):
    """Prints and returns how each ended."""
    outcomes = {}
    for step in steps:
        print(f"\n== {step.name}", flush=True)
        start = time.monotonic()
        outcomes[step.name] = _run(step, env)
        print(
            f"== {step.name} {outcomes[step.name]} after {time.monotonic() - start:.0f} s",
            flush=True,
        )
    print("\n" + "; ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    return outcomes


def _run(step, env):
    process = subprocess.Popen(step.command, env=env, process_group=0, stdin=subprocess.DEVNULL)
    try:
        return "failed" if process.wait(step.seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # Whatever it has left running would disturb the next step's figures.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_CLEAN_UP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _all_steps(real, pytest_arguments):
    """The figures come first, in case the machine's time runs out."""
    python = [sys.executable, "-u", "-m"]
    run = python if real else [*python, "gpu.double.rehearse"]
    bench = ["ucmd.ctl"] if real else ["ucmd.ctl.main"]
    size = [] if real else ["--size", "32M"]
    # On a GPU, tests/gpu/test_hardware.py has the same check of the transformers shim.
    shim = "tests/engine_shims/test_transformers.py"
    shim += "::test_two_processes_share_a_model_built_from_a_config"
    tests = ["tests/gpu", *([] if real else [shim]), *pytest_arguments]
    return [
        Step("bench", 180, [*run, *bench, "bench", "--device", "cuda", *size]),
        Step("registration", 70, [*run, "benchmarks.gpu.registration"]),
        Step("paths", 150, [*run, "benchmarks.gpu.paths"]),
        Step("first-token", 120, [*run, "benchmarks.gpu.first_token"]),
        Step("killed-client", 60, [*run, "benchmarks.gpu.killed_client"]),
        Step("tests", 1200, [*python, "pytest", "--continue-on-collection-errors", *tests]),
    ]


def main():
    real = os.environ["UCMD_TEST_GPU"] == "real"
    steps = {step.name: step for step in _all_steps(real, sys.argv[1:])}
    names = os.environ.get("STEPS", "").replace(",", " ").split() or list(steps)
    if unknown := [name for name in names if name not in steps]:
        sys.exit(f"STEPS has {unknown[0]!r}, but the steps are {', '.join(steps)}")
    with tempfile.TemporaryDirectory(prefix="ucmd-gpu-") as directory:
        env, violations = {**os.environ, "XDG_CACHE_HOME": directory}, Path(directory, "violations")
        violations.touch()
        if not real:
            build_double(Path(directory))
            env.update(LD_LIBRARY_PATH=directory, CUDA_DOUBLE_VIOLATIONS=str(violations))
        outcomes = run_steps([steps[name] for name in names], env)
        sys.exit(violations.read_text() or set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
