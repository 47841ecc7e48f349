"""A short run of what `make chaos` does."""

from support.chaos import AT_LEAST, Chaos


def test_faults_under_load_give_no_wrong_byte_no_hang_and_no_leak(directory):
    assert Chaos(directory, seed=1).run(faults=20) >= AT_LEAST
