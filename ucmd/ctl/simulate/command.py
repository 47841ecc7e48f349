"""The command itself: it reads the trace once, and replays it for each policy and capacity."""

import contextlib
import errno
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.progress import Progress

from ucmd import _native
from ucmd.ctl import output
from ucmd.ctl.simulate import results
from ucmd.ctl.simulate.advice import advise
from ucmd.ctl.simulate.capacity import Arena, Sizes, parse_capacity
from ucmd.ctl.simulate.model_size import model_size
from ucmd.ctl.simulate.reader import Trace
from ucmd.ctl.simulate.shapes import shape_of_groups, shape_of_model
from ucmd.ipc.text import parse_size, printable

_REQUESTS_PER_STEP = 500  # Between steps the progress bar moves, and Ctrl-C is seen.
_DEFAULT_CAPACITIES = "1%,2%,5%,10%,20%"
_TRACE_SUFFIXES = (".json", ".jsonl", ".gz")


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def simulate(
    trace: Annotated[
        Path, typer.Argument(help="In Mooncake's or kv-cache-tester's format; or a folder.")
    ],
    capacity: Annotated[
        str | None,
        _option("LIST", "Shares of the unique blocks (2%), blocks (9522) or sizes (64G)."),
    ] = None,
    policy: Annotated[
        str, _option("LIST", "Of lru, lfu, arc, unicache, adaptive and opt, the optimum.")
    ] = "lru,adaptive,opt",
    model: Annotated[
        str | None, _option("NAME", "Gives blocks a size: a config.json, its folder or a hub name.")
    ] = None,
    block_size: Annotated[
        str | None, _option("SIZE", "The bytes of one of the trace's blocks, in place of --model.")
    ] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 20, help="The tokens in one of its blocks, for --model."),
    ] = None,
    page_size: Annotated[str, _option("SIZE", "As for ucmd.")] = "16K",
    engine_cache: Annotated[
        str | None,
        _option("SIZE", "Each engine's own cache, or 0 for none. Default: as the trace has it."),
    ] = None,
    engines: Annotated[
        int, typer.Option(min=1, max=1024, help="How many engines take the requests in turn.")
    ] = 1,
    ssd: Annotated[str | None, _option("SIZE", "An SSD tier behind DRAM.")] = None,
    warm_up: Annotated[
        str, _option("SHARE", "The first requests, like 20%, which fill the cache uncounted.")
    ] = "0%",
    history: Annotated[
        str | None, _option("SIZE", "As for ucmd. Default: 1% of a capacity.")
    ] = None,
    decline_stores: Annotated[
        bool, typer.Option(help="As for ucmd: a request's own blocks may be the ones to go.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, _option("FILE", "Also draw a .png, .svg or .pdf.")] = None,
    force: output.ForceFlag = False,
) -> None:
    """Replay a trace through the daemon's cache, and print the hit ratios."""
    texts = _items("--capacity", _DEFAULT_CAPACITIES if capacity is None else capacity)
    capacities = [parse_capacity("--capacity", text) for text in texts]
    policies = _policies(policy)
    history_bytes = None if history is None else min(_size("--history", history, 0), 1 << 62)
    page_bytes, ssd_bytes = _size("--page-size", page_size, 1), ssd and _size("--ssd", ssd, 0)
    own_cache = None
    if engine_cache and engine_cache.strip() != "0":
        own_cache = parse_capacity("--engine-cache", engine_cache.strip())
    if engines > 1 and not own_cache:
        raise ValueError("--engines needs --engine-cache, the size of each one's own cache")
    warm_share = _share("--warm-up", warm_up)
    if model and block_size:
        raise ValueError("give --model or --block-size, not both")
    block_bytes = _size("--block-size", block_size, 1) if block_size else None
    layers = model_size(model) if model else None
    if plot:
        results.check_plot_path(plot)
        output.check_unused(plot, force)

    console = Console(stderr=True)
    with (
        _within_memory(trace),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        requests = _read(trace, progress, use_sizes=not (model or block_size))
        groups = {0: [(0, [block_bytes])]} if block_bytes else requests.groups
        shapes = {key: shape_of_groups(each, page_bytes) for key, each in groups.items()}
        if layers:
            shapes = {0: shape_of_model(layers, block_tokens or requests.block_tokens, page_bytes)}
        native, sizes = requests.native, Sizes(requests.native, shapes)
        arenas = [sizes.plan_arena("--capacity", each, capacity is None) for each in capacities]
        drive_pages = sizes.drive_pages(ssd, ssd_bytes) if ssd and ssd_bytes else 0
        if engine_cache:
            pages = sizes.plan_arena("--engine-cache", own_cache).pages if own_cache else 0
            native.model_engines(engines, pages, sizes.page_bytes, sizes.shapes)
        warm = int(warm_share * native.requests)
        runs = _Runs(native, sizes, history_bytes, decline_stores, warm, progress)
        outcome = runs.compare(policies, arenas, drive_pages)
        unbounded = None if as_json else runs.replay("lru", sizes.unbounded_pages(), 0, "no limit")

    if unbounded is None:
        print(results.as_json(outcome))
    else:
        print(
            f"{printable(trace.name)}: {native.requests:,} requests for "
            f"{native.requested_blocks:,} blocks, {native.unique_blocks:,} of them unique"
        )
        Console(width=160).print(results.as_table(outcome))
        if outcome.engine_ratio:
            print(
                f"The engines' own caches have {outcome.engine_ratio:.1%} of the blocks. "
                "As in `ucmctl stats`, the ratios are of the rest."
            )
        advised = "adaptive" if "adaptive" in policies else policies[0]
        print(advise(arenas, outcome.hit_ratios[advised], _hit_ratio(unbounded)))
    if plot:
        output.check_unused(plot, force)  # Again, for a replay can take minutes.
        results.plot(outcome, trace.name, plot)


def _items(flag: str, text: str) -> list[str]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise ValueError(f"{flag} is empty")
    return list(dict.fromkeys(items))


def _policies(text: str) -> list[str]:
    known = [*_native.policy_names(), "opt"]
    policies = _items("--policy", text.lower())
    for name in policies:
        if name not in known:
            raise ValueError(f"--policy: {name!r} is not one of {', '.join(known)}")
    return policies


def _size(flag: str, text: str, least: int) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
    if size < least:
        raise ValueError(f"{flag} cannot be {text}")
    return size


def _share(flag: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        number, percent, rest = text.strip().partition("%")
        if not rest and 0 <= (share := float(number) / (100 if percent else 1)) < 1:
            return share
    raise ValueError(f"{flag}: {text!r} is not a share under 100%, like 20%")


@contextlib.contextmanager
def _within_memory(trace: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise ValueError(f"{trace} is too large for memory; give a shorter part of it") from None


def _read(path: Path, progress: Progress, use_sizes: bool) -> Trace:
    trace, files = Trace(use_sizes), [path]
    try:
        if path.is_dir():
            files = sorted(each for each in path.iterdir() if each.suffix in _TRACE_SUFFIXES)
        bar = progress.add_task("Reading")
        for each in files:
            with progress.open(each, "rb", task_id=bar) as file:
                trace.read(file, str(each))
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from None
    trace.finish(str(path))
    return trace


class _Runs(NamedTuple):
    """What the replays have in common."""

    trace: _native.Trace
    sizes: Sizes
    history_bytes: int | None
    may_decline: bool
    warm_requests: int
    progress: Progress

    def compare(
        self, policies: Sequence[str], arenas: Sequence[Arena], drive_pages: int
    ) -> results.Results:
        runs = list(itertools.product(policies, arenas))
        hit_ratios: dict[str, list[float]] = {policy: [] for policy in policies}
        for number, (policy, arena) in enumerate(runs, 1):
            step = f"{policy} at {printable(arena.label)} ({number} of {len(runs)})"
            if self.progress.disable and len(runs) > 1:  # A log gets lines in place of a bar.
                self.progress.console.print(f"Replaying {step}", highlight=False)
            replay = self.replay(policy, arena.pages, drive_pages, step)
            hit_ratios[policy].append(_hit_ratio(replay))
            own, rest = replay.engine_blocks, replay.requested_blocks
            del replay
        return results.Results(arenas, hit_ratios, own / max(own + rest, 1))

    def replay(self, policy: str, pages: int, drive_pages: int, step: str) -> _native.Replay:
        sizes, options = self.sizes, (self.history_bytes, self.may_decline)
        replay = _native.Replay(
            self.trace, policy, pages, sizes.page_bytes, *options, sizes.shapes, drive_pages
        )
        bar = self.progress.add_task(f"Replaying {step}", total=self.trace.requests)
        for count in (self.warm_requests, self.trace.requests):
            replay.reset_counts()
            while served := replay.advance(min(count, _REQUESTS_PER_STEP)):
                count -= served
                self.progress.advance(bar, served)
        self.progress.remove_task(bar)
        return replay


def _hit_ratio(replay: _native.Replay) -> float:
    return replay.hit_blocks / max(replay.requested_blocks, 1)
