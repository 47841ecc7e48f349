"""How much of a GPU's memory the client may use. An engine has sized itself without us."""

_ENGINES_RESERVE_BYTES = 256 << 20  # vLLM leaves itself 150 MiB when it sizes its pool tightly.
_GRANULE_BYTES = 2 << 20


def our_share(free_bytes: int) -> int:
    """Given what would be free without us. The engine may yet grow, so most of it stays free."""
    return max(free_bytes - _ENGINES_RESERVE_BYTES, 0) // 4


def allocated_size(size: int) -> int:
    """The most that the driver takes for an allocation."""
    return -(-size // _GRANULE_BYTES) * _GRANULE_BYTES
