"""What ucmd needs of a shared store. tests/support/conformance.py checks each kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

# Each record's name, and the buffers that make up its bytes.
Records = Sequence[tuple[str, Sequence[memoryview]]]


class SharedStore(ABC):
    """Keeps bytes under names, and may forget any of them at any time.

    It runs in a process of its own, so it may block, hang or crash. Several threads call it at
    once. Any exception is a failure of the store: ucmd sets it aside, and opens it again later.
    ucmd checks all that it reads, so the store need not. A name has at most 100 of `a-z0-9-`.
    """

    @abstractmethod
    def __init__(self, url: str) -> None: ...

    @abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]:
        """Says which it has. Those should now be the last that it evicts."""

    @abstractmethod
    def put(self, records: Records) -> None:
        """Keeps each record. The buffers are valid only until this returns."""

    @abstractmethod
    def get(self, records: Records) -> list[int]:
        """Fills each record's buffers in order, as far as its bytes go.

        Returns the size of each, or 0 if it is missing. One that does not fit may have any size
        above its buffers'. If anything may still write to them, raise rather than return.
        """

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Removes records, so that they can be put again. Some may be missing."""

    def register(self, arena: memoryview) -> None:  # noqa: B027
        """Is told, before any transfer, of the memory that most buffers will be in."""

    def list_names(self, prefix: str) -> Iterator[Sequence[str]]:
        """Optional. Yields every name that begins with `prefix`, so that a purge is complete.

        Yield a batch at least every second, even an empty one. Each is deleted before the next.
        """
        raise NotImplementedError

    def delete_prefix(self, prefix: str) -> Iterator[int]:
        """Yields how many it has removed. A store that can do this unlisted may override it."""
        for names in self.list_names(prefix):
            if names:
                self.delete(names)
            yield len(names)

    def get_heads(self, names: Sequence[str], size: int) -> list[bytes | None]:
        """The first bytes of each record, or None if it is missing. It should not count as a use.

        With `list_names`, this is how a salt's records, and old ones, are found.
        """
        heads = [memoryview(bytearray(size)) for _ in names]
        sizes = self.get([(name, [head]) for name, head in zip(names, heads, strict=True)])
        return [bytes(head) if found else None for head, found in zip(heads, sizes, strict=True)]

    @classmethod
    def can_list(cls) -> bool:
        return cls.list_names is not SharedStore.list_names

    @classmethod
    def can_delete_prefix(cls) -> bool:
        inherited = SharedStore.list_names, SharedStore.delete_prefix
        return (cls.list_names, cls.delete_prefix) != inherited
