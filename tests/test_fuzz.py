"""A short run of `make fuzz`."""

import pytest

from support import fuzz


@pytest.mark.parametrize(
    ("target", "cases", "expected"),
    [
        ("rings", 150, {"served"}),
        ("control", 500, {"served"}),
        ("table", 300, {"adopted", "refused"}),
        ("index", 200, {"restored"}),
        ("records", 3000, {"refused"}),
    ],
)
def test_mutated_input_neither_crashes_nor_hangs(target, cases, expected):
    assert fuzz.run(target, 1, cases, 10).keys() >= expected
