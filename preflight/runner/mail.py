"""How supervisors talk through the store: numbered orders from the lead to each, and inboxes for their reports.

A report costs one store operation and an order three, whatever the size of the job. All of it is JSON.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from preflight.runner.store import Store

Message = dict[str, Any]

_RANKS_PER_INBOX = 128  # keeps an inbox far under the store's limit of 8 MiB on a value sent to it
_LARGEST_SWAP = 7 * 2**20
_EMPTY = b"\n"
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_POLL_SECONDS = (0.002, 0.05)
_SECONDS_PER_INBOX = 0.001  # so that polling takes the same share of the lead's time at any size


def inbox_of(rank: int) -> int:
    """Until it has a rank, a supervisor goes by its index."""
    return rank // _RANKS_PER_INBOX


def _encode(message: Any) -> bytes:
    return _ENCODER.encode(message).encode()


class Mailbox:
    """One supervisor's end. Its `name` is new in each run, so a store that torchrun reuses holds no order for it."""

    def __init__(self, store: Store, name: str, inbox: int) -> None:
        self.store, self._name, self.inbox = store, name, inbox
        self._received = 0

    def post(self, kind: str, **fields: Any) -> None:
        self.store.append(
            f"preflight/inbox/{self.inbox}", _encode({"from": self._name, "kind": kind, **fields}) + b"\n"
        )

    async def next_order(self, seconds: float) -> Message:
        key = f"preflight/order/{self._name}/{self._received + 1}"
        order: Message = json.loads(await self.store.wait_for(key, seconds))
        self._received += 1
        return order


class PostOffice:
    """The lead's end."""

    def __init__(self, store: Store, supervisors: int, patience: float, run_id: str) -> None:
        self.store, self.run_id = store, run_id
        self.patience = patience  # how long either end bears the other's silence
        self.handlers: dict[str, Callable[[Message], None]] = {}
        self._read: dict[str, bytes] = {}  # what each inbox held when it was last read
        self.open_inboxes(supervisors)
        self._sent: Counter[str] = Counter()
        self._last_order: dict[str, float] = {}
        self._pause = _POLL_SECONDS[0]

    def open_inboxes(self, ranks: int) -> None:
        for number in range(inbox_of(ranks - 1) + 1):
            self._read.setdefault(f"preflight/inbox/{number}", _EMPTY)

    def order(self, supervisors: Collection[str], kind: str, **fields: Any) -> None:
        self._send(supervisors, itertools.repeat(_encode({"kind": kind, "patience": self.patience, **fields})))

    def order_each(self, own: Mapping[str, Any], kind: str, **fields: Any) -> None:
        """Each supervisor's order also holds what is its `own`. The rest is encoded only once."""
        opening = _encode({"kind": kind, "patience": self.patience, **fields}).removesuffix(b"}")
        self._send(own, (b'%s,"own":%s}' % (opening, _encode(value)) for value in own.values()))

    def _send(self, supervisors: Collection[str], orders: Iterable[bytes]) -> None:
        if supervisors:
            self._sent.update(iter(supervisors))
            self._last_order.update(dict.fromkeys(supervisors, time.monotonic()))
            self.store.set(
                zip((f"preflight/order/{name}/{self._sent[name]}" for name in supervisors), orders, strict=False)
            )
            self._pause = _POLL_SECONDS[0]

    async def serve(self) -> NoReturn:
        """Hands each report to the handler of its kind, and shows everyone that the lead lives. Ends in StoreLost."""
        next_round = time.monotonic()
        while True:
            for message in await self._collect():
                # A store that torchrun reuses still holds the last words of an earlier attempt's supervisors.
                known = message["kind"] == "hello" or message["from"] in self._sent
                if known and (handler := self.handlers.get(message["kind"])):
                    handler(message)
            if time.monotonic() >= next_round:
                next_round = time.monotonic() + min(self.patience / 6, 1)
                due = time.monotonic() - self.patience / 3
                self.order([name for name, last in self._last_order.items() if last < due], "tick")
            await asyncio.sleep(self._pause + len(self._read) * _SECONDS_PER_INBOX)
            self._pause = min(self._pause * 1.2, _POLL_SECONDS[1])

    async def _collect(self) -> list[Message]:
        """An inbox is emptied only if it still holds just what was read, so that no report is ever lost."""
        inboxes = list(self._read.items())
        swaps = [(key, read if len(read) < _LARGEST_SWAP else _EMPTY, _EMPTY) for key, read in inboxes]
        contents = await self.store.swap(swaps, self.patience)
        messages: list[Message] = []
        for (key, read), content in zip(inboxes, contents, strict=True):
            fresh = content.removeprefix(read) if content != _EMPTY else b""
            messages += json.loads(b"[%s]" % fresh.strip().replace(b"\n", b",")) if fresh else []
            self._read[key] = content
        return messages
