"""The lead's list of supervisors: waiting for them, and addressing them all."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from preflight.diagnose import rendezvous
from preflight.diagnose.rendezvous import Arrival
from preflight.launch.job import Job
from preflight.report.model import Finding, Report
from preflight.runner.clock import happens
from preflight.runner.cluster import Cluster
from preflight.runner.mail import Message, PostOffice
from preflight.runner.stop import Stop

DIAL_SECONDS = 5
_LAST_CALL_SECONDS = 30  # as long as torchrun waits for more nodes once it has MIN of MIN:MAX
_DISPUTE_SECONDS = 5  # for more voices, once the first dispute is heard


class Roll:
    def __init__(self, office: PostOffice, job: Job, lead_name: str, stop: Stop) -> None:
        self.arrivals: dict[str, Arrival] = {}
        self._office, self._job, self._lead_name, self._stop = office, job, lead_name, stop
        self._by_index: dict[int | None, Arrival] = {}
        self._open, self._disputed, self._latest = True, False, time.monotonic()
        self._answers: dict[str, dict[str, Any]] = defaultdict(dict)
        self._changed = asyncio.Event()
        office.handlers.update(hello=self._greet, goodbye=self._strike, answer=self._note)
        stop.on_signal.append(self._changed.set)

    async def call(self, seconds: float, on_wait: Callable[[str], None]) -> list[Finding]:
        job, started, notice_after = self._job, time.monotonic(), 5.0
        fewest = min(job.c10d.fewest_nodes, job.count) if job.c10d else job.count
        while (len(self.arrivals) < job.count or self._lead_name not in self.arrivals) and not self._stop.signal:
            deadline = started + seconds
            if self._disputed or len(self.arrivals) >= fewest:
                deadline = min(deadline, self._latest + (_DISPUTE_SECONDS if self._disputed else _LAST_CALL_SECONDS))
            if (now := time.monotonic()) >= deadline and self.arrivals:
                break
            if now >= started + notice_after:
                absent = rendezvous.name_absent(list(self.arrivals.values()), job.count, job.expected)
                on_wait(f"rendezvous: waiting for {absent}, {now - started:.0f} s of {seconds:g}")
                notice_after *= 2
            self._changed.clear()
            await happens(self._changed, max(min(deadline, started + notice_after) - now, 0.01))
        self._open = False
        self._stop.check()
        endpoint = f"{job.endpoint.host}:{self._office.store.port}"
        arrivals = list(self.arrivals.values())
        findings = rendezvous.judge_roll(arrivals, fewest, job.expected, endpoint, time.monotonic() - started)
        if job.c10d and not job.c10d.recognises_endpoint:
            findings.insert(0, rendezvous.unrecognised_endpoint(job.node, job.endpoint.host))
        return findings

    async def try_second_store(self) -> list[Finding]:
        """Has every node dial what will be rank 0 under c10d, as torchrun's workers will."""
        if not self._job.c10d:
            return []
        first = self.arrivals[next(iter(rendezvous.number_ranks(list(self.arrivals.values()))))]
        self.tell("dial", host=first.c10d_address, port=first.door, node=first.node)
        await self._stop.unless_signalled(self.answers("dial", 8 * DIAL_SECONDS))
        contacts = {self.arrivals[name].node: contact for name, contact in self._answers["dial"].items()}
        return rendezvous.judge_second_store(first, contacts)

    def welcome(self, cluster: Cluster, report: Report) -> None:
        """Gives each supervisor what it needs for a verdict of its own, should it lose the lead."""
        own = self._lead_name
        if own not in self.arrivals:
            return
        ranks, speakers = defaultdict(list), dict[str, str]()
        for rank in cluster.ranks:
            ranks[rank.supervisor].append(rank.number)
            if rank.supervisor != own:
                speakers.setdefault(rank.node, rank.supervisor)
        elsewhere = [self.arrivals[name] for node, name in speakers.items() if node != self._job.node][:2]
        lead = {"node": self._job.node, "ranks": ranks[own], "door": self.arrivals[own].door}
        parts = {
            name: {
                "ranks": ranks[name],
                "speaks": speakers.get(arrival.node) == name,
                "witnesses": [[each.address, each.door] for each in elsewhere if each.node != arrival.node][:1],
            }
            for name, arrival in self.arrivals.items()
        }
        job = {"run_id": report.run.id, "backend": report.backend, "world_size": report.world_size}
        self._office.order_each(parts, "welcome", **job, lead=lead)

    def tell(self, kind: str, **fields: Any) -> None:
        self._answers[kind].clear()
        self._office.order(self.arrivals, kind, **fields)

    async def answers(self, kind: str, seconds: float, excused: Iterable[str] = ()) -> set[str]:
        """Waits for everyone's answer to `tell`, and returns who gave none."""
        deadline, owing = time.monotonic() + seconds, self.arrivals.keys() - set(excused)
        while (owing := owing - self._answers[kind].keys()) and time.monotonic() < deadline:
            self._changed.clear()
            await happens(self._changed, deadline - time.monotonic())
        return owing

    def _greet(self, message: Message) -> None:
        arrival = Arrival(**message["arrival"])
        if not self._open:
            self._office.order([arrival.name], "turned_away", count=len(self.arrivals))
            return
        rival = self._by_index.get(arrival.index) if arrival.index is not None else None
        if rival and rival.restart < arrival.restart:  # left in the store by an attempt that torchrun ended
            self.arrivals.pop(rival.name, None)
        elif (rival and rival.name in self.arrivals) or arrival.count != self._job.count:
            self._disputed = True
        self.arrivals[arrival.name] = self._by_index[arrival.index] = arrival
        self._office.order([arrival.name], "tick")
        self._latest = time.monotonic()
        self._changed.set()

    def _strike(self, message: Message) -> None:
        if self._open:
            self.arrivals.pop(message["from"], None)

    def _note(self, message: Message) -> None:
        self._answers[message["to"]][message["from"]] = message.get("value")
        self._changed.set()
