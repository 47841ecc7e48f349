"""What every benchmark here shares: its command line, and its Markdown tables."""

import argparse
from collections.abc import Iterable, Sequence


def wants_quick_run(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--quick", action="store_true", help="small sizes, which show only that it works"
    )
    return bool(parser.parse_args().quick)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as soon as it has been measured."""
    print("|", " | ".join(headings), "|")
    print("|" + "---|" * len(headings), flush=True)
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()
