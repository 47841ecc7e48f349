"""Lookups, loads and stores in one namespace."""

import functools
import operator
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ucmd import _native
from ucmd.ipc.client.keys import BlockHashes, native_keys, salt_digest_of
from ucmd.ipc.client.namespace import Namespace, family_digest, native_spec, shard_number
from ucmd.ipc.client.request import Request
from ucmd.ipc.client.transfer import Transfer
from ucmd.ipc.copy.queues import Groups
from ucmd.ipc.faults import Fault

if TYPE_CHECKING:
    from ucmd.ipc.client.client import Client

_MISS = (0, 0, b"", 0, _native.ALL_BLOCKS)
_NAP_SECONDS = 0.02
_PREFETCH_PATIENCE_SECONDS = 4.0  # With no block arriving. A drive counts as stalled by then.
_TIERS = ("hbm", "dram", "ssd", "store", None)
LONGEST_PIN_SECONDS = 30 * 86400

Floors = Mapping[int, int]
Layers = Sequence[int] | Sequence[Sequence[int]]
Salt = str | bytes | None


class Match(NamedTuple):
    """Which prefixes of some keys can be loaded. Lengths count from the first key."""

    lengths: Sequence[int]  # Ascending. With windowed groups they have gaps.
    longest: int  # `start` if there is none.
    hold: int | None  # Keeps the blocks from eviction. Any process may renew or release it.


class KVCache:
    """Made by `Client.register` or `Client.open`. A miss or a fault is a smaller count."""

    def __init__(
        self,
        client: "Client",
        namespace: Namespace,
        shard: str | None,
        groups: Groups,
        layers: Layers | None = None,
    ) -> None:
        self.namespace = namespace
        self._client = client
        self._spec = native_spec(namespace)
        client._namespaces.add(self, self._spec, "@private:" in namespace.model)
        self._groups = groups
        self._binding = None
        if shard is None:
            return
        parts = [part for group in groups if group for part in group.parts]
        devices = sorted({part.device for part in parts})
        if len(devices) != 1:
            raise ValueError(
                f"unsupported layout: the tensors must be on one device, not on {devices}; "
                "make each device a shard"
            )
        self._device = devices[0]
        self._writable = all(part.writable for part in parts)
        self._movable = [part.tensor for part in parts if hasattr(part.tensor, "data_ptr")]
        self._addresses = [tensor.data_ptr() for tensor in self._movable]
        layouts = [group.native() if group else None for group in groups]
        self._binding = _native.Binding(
            self._spec, shard_number(namespace, shard), layouts, _layer_spans(groups, layers)
        )
        if (runtime := client._live_runtime()) and (queues := runtime.queues(self._device)):
            queues.prepare(layouts)  # A GPU's set-up is paid for now, not by a request.

    @functools.cached_property
    def family(self) -> bytes:
        """A digest that is the same for all the namespaces that share blocks with this one."""
        return family_digest(self.namespace)

    def layer_wise_limit(self) -> int:
        """How many blocks one client's layer-wise loads can be sure to have under way at once."""
        session = self._session()
        return session.layer_wise_limit(self._spec) if session else 0

    def lookup(self, keys: Sequence[bytes]) -> int:
        """The longest usable prefix, in blocks. It is held until it is loaded, or for a while."""
        return self._ask(keys, True, 0, len(keys), 0, "", None)[0]

    def match(
        self,
        keys: Sequence[bytes],
        start: int = 0,
        limit: int | None = None,
        *,
        floors: Floors | None = None,
    ) -> Match:
        """Every usable length above `start` and up to `limit`, and a hold on their blocks.

        The engine has the first `start` blocks already, so they are not looked up. Give it every
        key all the same, since eviction counts them as used. `floors` maps a windowed group to the
        position before which the engine will read none of its blocks, so a hit does not need them.
        """
        return self._match(keys, start, limit, 0, "", floors)[0]

    def request(
        self,
        keys: Sequence[bytes],
        task: str | None = None,
        id: int | None = None,
        *,
        handoff: bool = False,
    ) -> Request:
        """Follows one request of an engine, whose prompt has these keys. It sends nothing yet.

        Ranks that each look the request up give it one `id`, which no other request may have. A
        `handoff` takes over what a prefill engine has just stored, and is counted apart from hits.
        """
        _check_length(keys)
        return Request(self, keys, _label(task), id, bool(handoff))

    def fetch(self, keys: Sequence[bytes], wait: bool = True, *, start: int = 0) -> bool:
        """Brings what this host lacks from the daemon's shared stores, for a lookup to find.

        Returns True once that has ended or passed its deadline, which with no stores is at once.
        With `wait=False` it never blocks, so call it until it does. The blocks before `start` are
        not fetched, but S3 needs their keys to find the rest.
        """
        if not 0 <= start <= len(keys):
            raise ValueError(f"start must be from 0 to {len(keys)}, but is {start}")
        return self._poll_stores(keys, wait, start, for_load=True)

    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        """The tier of each block of the longest hit: `hbm`, `dram`, `ssd` or `store`.

        It is no lookup, holds nothing, and asks no shared store: one counts after a `fetch`. With
        several groups it is the slowest. None is for a missing block before the only window.
        """
        if len(keys) > _native.MAX_LOCATED_KEYS:
            raise ValueError(f"locate takes {_native.MAX_LOCATED_KEYS} keys, not {len(keys)}")
        session = self._session()
        answer = session and self._noted(session.locate(self._spec, native_keys(keys)))
        return [_TIERS[tier] for tier in answer[-1]] if answer else []

    def prefetch(self, keys: Sequence[bytes], wait: bool = True) -> int:
        """Brings the longest hit into DRAM from any tier, up to half of DRAM. It is no lookup.

        Returns how many leading blocks are there. With `wait=False` it only starts that.
        """
        self._poll_stores(keys, wait, 0, for_load=False)
        hashes, count, arrived, deadline = native_keys(keys), 0, -1, 0.0
        while session := self._session():
            answer = session.prefetch(self._spec, hashes, _NAP_SECONDS if wait else 0)
            count, present, pending, _ = self._noted(answer)
            if present > arrived:
                arrived, deadline = present, time.monotonic() + _PREFETCH_PATIENCE_SECONDS
            if not (wait and pending and time.monotonic() < deadline):
                break
        return count

    def pin(self, keys: Sequence[bytes], seconds: float, *, salt: Salt = None) -> int:
        """Keeps a prefix in DRAM for that long, its blocks that have yet to be stored too.

        Returns how many leading keys are pinned: fewer if pins have their whole share of DRAM.
        Pinning the same keys again sets a new time. `salt` is as for `store`.
        """
        if not 0 < seconds <= LONGEST_PIN_SECONDS:
            raise ValueError(f"a pin lasts for over 0 seconds and up to 30 days, not {seconds}")
        return self._pin(keys, max(round(1000 * seconds), 1), salt_digest_of(keys, salt))

    def unpin(self, keys: Sequence[bytes]) -> bool:
        """Ends the pin of these very keys, whoever made it. Returns False if there was none."""
        return bool(self._pin(keys, 0, 0))

    def renew(self, hold: int | None) -> bool:
        """Gives a hold a new lifetime. Returns False if it had ended."""
        session = self._session()
        return bool(hold and session and session.renew(hold))

    def release(self, hold: int | None) -> None:
        if hold and (session := self._session()):
            session.drop_hold(hold)

    def load(
        self,
        keys: Sequence[bytes],
        block_ids: Any,
        *,
        floors: Floors | None = None,
        handoff: bool = False,
        layer_wise: bool = False,
        stream: Any = None,
    ) -> Transfer:
        """Starts copying the keys' blocks into the tensors, at `block_ids`.

        With several groups, `block_ids` has a list for each. Only the window of a windowed group
        is loaded, and none of it before the group's entry in `floors`. Its other ids may be None.
        `handoff` is as for `request`.

        With `layer_wise`, it copies layer after layer if DRAM grants every block at once, and then
        cannot fail or be cancelled. Otherwise it is an ordinary load. See `Transfer.wait_layer`.
        """
        return self._transfer(
            False,
            keys,
            block_ids,
            stream,
            floors=floors,
            handoff=bool(handoff),
            layer_wise=bool(layer_wise),
        )

    def store(
        self,
        keys: Sequence[bytes],
        block_ids: Any,
        parent: bytes | None = None,
        task: str | None = None,
        *,
        decoded: int = 0,
        essential: bool = False,
        durable: bool = False,
        salt: Salt = None,
        stream: Any = None,
    ) -> Transfer:
        """Starts copying the tensors' blocks at `block_ids` into the cache, under the keys.

        `parent` is the key before `keys[0]`; a slice of `block_hashes` knows its own. A windowed
        group's id is None for a block that it does not have. Two hints help eviction: `task` labels
        the traffic, and `decoded` is how many of the last blocks hold generated tokens. The policy
        may not decline an `essential` store, such as one that another engine is waiting for.

        A store runs at the speed of memory, and drives that fall behind do not get all of it. A
        `durable` one waits for them instead, for as long as they make progress.

        `salt` is the one that `ucmctl purge --salt` erases the blocks by. The keys of
        `block_hashes` know their own.
        """
        if not 0 <= operator.index(decoded) <= len(keys):
            raise ValueError(f"decoded must be from 0 to the {len(keys)} keys, not {decoded}")
        options = (
            _label(task),
            int(decoded),
            bool(essential),
            bool(durable),
            salt_digest_of(keys, salt),
        )
        return self._transfer(True, keys, block_ids, stream, parent, *options)

    def _session(self) -> _native.Session | None:
        runtime = self._client._live_runtime()
        if runtime is None or runtime.closed:
            return None
        session = runtime.link.session
        if session is None:
            runtime.faults.note(Fault.DETACHED)
        return session

    def _poll_stores(self, keys: Sequence[bytes], wait: bool, start: int, for_load: bool) -> bool:
        _check_length(keys)
        session = self._session()
        if session is None or not session.has_stores():
            return True
        hashes = native_keys(keys)
        if not wait:
            return not session.poll_stores(self._spec, hashes, start, False, for_load, 0)
        afresh = True
        while session.poll_stores(self._spec, hashes, start, afresh, for_load, _NAP_SECONDS):
            afresh = False
        return True

    def _pin(self, keys: Sequence[bytes], milliseconds: int, salt: int) -> int:
        _check_length(keys)
        if (session := self._session()) is None:
            return 0
        return self._noted(session.pin(self._spec, native_keys(keys), milliseconds, salt))[0]

    def _noted(self, answer: tuple[int, int, int, bool, bytes]) -> tuple[int, int, bool, bytes]:
        if answer[0] and (runtime := self._client._runtime):
            runtime.faults.note(Fault(answer[0]))
        return answer[1:]

    def _match(
        self,
        keys: Sequence[bytes],
        start: int,
        limit: int | None,
        request: int,
        task: str,
        floors: Floors | None,
        handoff: bool = False,
    ) -> tuple[Match, int, int | None]:
        """Returns also the blocks that are present, and those that are admitted."""
        if operator.index(start) < 0 or (limit is not None and operator.index(limit) < 0):
            raise ValueError(f"start and limit cannot be negative, but are {start} and {limit}")
        count = len(keys)
        first, end = int(min(start, count)), int(count if limit is None else min(limit, count))
        longest, hold, usable, present, admitted = self._ask(
            keys, False, first, end, request, task, floors, handoff
        )
        lengths: Sequence[int] = range(start + 1, start + longest + 1)
        if usable:
            lengths = [n for i, n in enumerate(lengths) if usable[i >> 3] >> (i & 7) & 1]
        match = Match(lengths, start + longest, hold or None)
        return match, present, None if admitted == _native.ALL_BLOCKS else admitted

    def _end_request(self, request: int, reply_tokens: int) -> None:
        runtime = self._client._runtime
        if runtime and not runtime.closed and (session := runtime.link.session):
            session.end_request(self._spec, request, reply_tokens)

    def _ask(
        self,
        keys: Sequence[bytes],
        hold_until_used: bool,
        start: int,
        limit: int,
        request: int,
        task: str,
        floors: Floors | None,
        handoff: bool = False,
    ) -> tuple[int, int, bytes, int, int]:
        _check_length(keys)
        floor, floored = (min(self._checked(floors).values()), list(floors)) if floors else (0, ())
        session = self._session()
        if session is None:
            return _MISS
        answer = session.match(
            self._spec,
            native_keys(keys),
            hold_until_used,
            start,
            limit,
            request,
            task,
            floor,
            floored,
            handoff,
        )
        if answer[0] and (runtime := self._client._runtime):
            runtime.faults.note(Fault(answer[0]))
        return answer[1:]

    def _transfer(
        self,
        storing: bool,
        keys: Sequence[bytes],
        block_ids: Any,
        stream: Any,
        parent: bytes | None = None,
        task: str = "",
        decoded: int = 0,
        essential: bool = False,
        durable: bool = False,
        salt: int = 0,
        floors: Floors | None = None,
        handoff: bool = False,
        layer_wise: bool = False,
    ) -> Transfer:
        if self._binding is None:
            raise ValueError("this cache was opened with no tensors, so it can only look up")
        if not (storing or self._writable):
            raise ValueError("cannot load into a read-only array")
        if self._addresses != [tensor.data_ptr() for tensor in self._movable]:
            raise ValueError(
                "a tensor's memory has moved since it was registered, "
                "as share_memory_() and resize_() do; register it again"
            )
        if parent is None and isinstance(keys, BlockHashes):
            parent = keys.parent
        transfer = self._binding.prepare(
            storing,
            native_keys(keys),
            self._ids_per_group(block_ids),
            parent,
            task,
            decoded,
            essential,
            durable,
            handoff,
            salt,
            list(self._checked(floors).items()) if floors else (),
            layer_wise,
        )
        session = self._session()
        runtime = self._client._runtime
        queues = runtime.queues(self._device) if runtime else None
        if session is None or queues is None or not len(keys):
            transfer.cancel()
            return Transfer(transfer, None)
        return queues.submit(transfer, session, storing, self._groups, stream)

    def _checked(self, floors: Floors) -> Floors:
        windows = self.namespace.windows
        for group, floor in floors.items():
            if not 0 <= group < len(windows) or windows[group] is None:
                raise ValueError(f"floors are for groups with a window, and {group} is not one")
            if not 0 <= operator.index(floor) <= _native.MAX_LOOKUP_KEYS:
                raise ValueError(f"a floor is a position among the keys, not {floor}")
        return floors

    def _ids_per_group(self, block_ids: Any) -> list[list[int | None]]:
        ids = _as_list(block_ids)
        if len(self._groups) == 1 and not (len(ids) == 1 and _is_list(ids[0])):
            return [ids]
        if len(ids) != len(self._groups) or not all(map(_is_list, ids)):
            raise ValueError(f"block_ids needs a list for each of the {len(self._groups)} groups")
        return [_as_list(group_ids) for group_ids in ids]


def _layer_spans(groups: Groups, layers: Any) -> list[tuple[int, int, int, int]]:
    if layers is None:
        layers = [None] * len(groups)
    elif not all(map(_is_list, layers)):
        layers = [layers]
    if len(layers) != len(groups):
        raise ValueError(f"layers needs a list for each of the {len(groups)} groups")
    return sorted(
        (layer, number, begin, end)
        for number, group in enumerate(groups)
        if group
        for layer, begin, end in group.spans(layers[number])
    )


def _label(task: str | None) -> str:
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a str, not {type(task).__name__}")
    if task and (size := len(task.encode())) > _native.MAX_TASK_BYTES:
        raise ValueError(f"a task label has at most {_native.MAX_TASK_BYTES} bytes, not {size}")
    return task or ""


def _check_length(keys: Sequence[bytes]) -> None:
    if len(keys) > _native.MAX_LOOKUP_KEYS:
        raise ValueError(f"a lookup takes at most {_native.MAX_LOOKUP_KEYS} keys, not {len(keys)}")


def _is_list(values: Any) -> bool:
    return isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0


def _as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)
