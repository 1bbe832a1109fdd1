"""A supervisor's own workers: starting them, following what they do, and saying so to the lead."""

import asyncio
import contextlib
import json
import linecache
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from preflight.host.memory import oom_kills
from preflight.host.nccl_log import NcclLog
from preflight.launch.job import Job
from preflight.runner import layers
from preflight.runner.children import Child, Event, ForkServer
from preflight.runner.clock import happens
from preflight.runner.mail import Mailbox, Message
from preflight.runner.seats import Place, needs_fresh_interpreter
from preflight.runner.streams import scrub
from preflight.words import shorten

_PROGRESS_INTERVAL = 0.5
_PROGRESS_A_SECOND = 2000  # from the whole job
_INSPECTION_SECONDS = 0.8
_KILL_SECONDS = 20  # tearing down a CUDA context takes seconds
_LARGEST_RECORDS = 2**17  # bytes for each rank and layer
_LARGEST_USER_RECORDS = 2**14
_MOST_RECORDS = 1000
_FREE_TEXT: tuple[str, ...] = ("step", "text", "error", "stack")


def progress_interval(supervisors: int, timeout: float) -> float:
    """The seconds between one supervisor's signs of progress: few enough for one lead, and well within the deadline."""
    return max(_PROGRESS_INTERVAL, min(supervisors / _PROGRESS_A_SECOND, timeout / 4))


class Worker:
    """What is known of one rank, kept as the fields of a RankEvidence."""

    def __init__(self, seat: dict[str, Any], logs: Path | None, label: str, on_change: Callable[["Worker"], None]):
        self.seat = seat
        self.child: Child | None = None
        self.seen: dict[str, Any] = {"state": "running"}
        self._on_change = on_change
        self._steps: list[str] = []
        self._clues: dict[str, Any] = {}
        self._free_text = _FREE_TEXT
        self._room = _LARGEST_RECORDS
        self._inspected = asyncio.Event()
        self._oom_kills = oom_kills()
        stem = f"{label}rank{seat['job_rank']}"
        self.files = [logs / f"{stem}.log", logs / f"{stem}.nccl.log"] if logs else []
        self._log, self._nccl_path = self.files or [Path("/dev/null")] * 2
        self._nccl = NcclLog(self._nccl_path) if seat["backend"] == "nccl" else None

    def start(self, server: ForkServer, env: Mapping[str, str | None]) -> None:
        arguments = {"seat": self.seat, "env": env, "nccl_log_path": str(self._nccl_path)}
        self.child = server.fork("preflight.runner.worker:work", arguments, self._take, self._log)

    def run(self, layer: layers.Layer) -> None:
        if self.child is None or self.child.ended.is_set():
            self._on_change(self)
            return
        self.seen, self._steps, self._clues = {"state": "running"}, [], {}
        self._free_text, self._room = _FREE_TEXT, _LARGEST_RECORDS
        if not layer.built_in:
            self._free_text, self._room = (*_FREE_TEXT, "name", "value"), _LARGEST_USER_RECORDS
        self.child.output.lines.clear()  # what an earlier layer printed is no evidence in this one
        self.child.send({"command": "run", "path": str(layer.path), "needs_device": layer.needs_device})

    def nccl_moved(self) -> bool:
        return self._nccl is not None and self._nccl.advance() and self.seen["state"] == "running"

    async def inspect(self) -> None:
        child = self.child
        if child is None or child.ended.is_set():
            return
        if child.is_frozen():
            self.seen["state"] = "frozen"
            return
        if self.seen["state"] == "running":
            child.dump_stack()
        child.send({"command": "inspect"})
        await happens(self._inspected, _INSPECTION_SECONDS)
        if self.seen["state"] == "running":
            await asyncio.sleep(0.05)  # the dump is written line by line
            stack = self.seen.setdefault("stack", child.dumps.stack())
            if stack and ".wait(" in _source(stack[0]):  # on a send or a receive, which gloo does not record
                self.seen.setdefault("collectives", {})["in_wait"] = True

    def evidence(self) -> dict[str, Any]:
        found = {"rank": self.seat["job_rank"], **self.seen}
        if found["state"] == "done":
            found.pop("step", None)
        elif self._clues:
            found["records"] = found.get("records", {}) | self._clues
        if "stack" in found:
            found["stack"] = tidy_stack(found["stack"])
        if "error" in found:
            found["error"] = shorten(found["error"], 3000)
        if self.child and found["state"] in ("raised", "died"):
            found["output"] = [line[:400] for line in self.child.output.lines if line.strip()][-25:]
        if self._nccl:
            self._nccl.advance()
            found["nccl"] = scrub(self._nccl.summary())
        return found

    def _keep(self, name: str, value: Any) -> None:
        records = self.seen.setdefault("records", {})
        if name in records:
            self._room += len(json.dumps(records.pop(name)))
        if len(json.dumps(value)) > self._room:
            value = "(too large to keep)"
        self._room -= len(json.dumps(value))
        if len(records) < _MOST_RECORDS:
            records[name] = value

    def _take(self, event: Event) -> None:
        seen = self.seen
        # Only free text: masking part of an address or of a state would make a fault of its own.
        event.update({key: scrub(event[key]) for key in self._free_text if key in event})
        match event.pop("event"):
            case "enter":
                self._steps.append(shorten(event["step"], 200))
                seen.update(step=self._steps[-1], steps=seen.get("steps", 0) + 1)
            case "leave" if self._steps:
                left = self._steps.pop()
                seen["step"] = self._steps[-1] if self._steps else f"after {left}"
            case "record":
                self._keep(shorten(event["name"], 100), event["value"])
            case "clue":
                self._clues[event["name"]] = event["value"]
            case "warn" if len(seen.get("warnings", ())) < 20:
                seen.setdefault("warnings", []).append(shorten(event["text"], 500))
            case "collectives":
                seen.update(event)
                self._inspected.set()
                return
            case "end":
                seen.update(event)
            case "exit" if seen["state"] != "raised":
                assert self.child
                seen.update(state="died", exit_code=event["code"], stack=self.child.dumps.stack())
                if event["code"] == -signal.SIGKILL and oom_kills() > self._oom_kills:
                    seen["cause"] = "host_out_of_memory"
                self._inspected.set()
        self._on_change(self)


def _source(frame: str) -> str:
    file, _, line = frame.rpartition(" in ")[0].rpartition(":")
    return linecache.getline(file, int(line))


def tidy_stack(stack: Sequence[str]) -> list[str]:
    """Without the runner's frames, which are the same for every fault."""
    plumbing = ("/preflight/runner/", "<frozen importlib", "<string>", "/contextlib.py", "/c10d_logger.py")
    return [frame[-300:] for frame in stack if not any(part in frame for part in plumbing)][:12]


class Crew:
    """Obeys the lead's orders about groups. Several groups may run side by side."""

    def __init__(
        self, job: Job, server: ForkServer, mailbox: Mailbox, known: Sequence[layers.Layer], logs: Path | None
    ) -> None:
        self._job, self._server, self._mailbox, self._known, self._logs = job, server, mailbox, known, logs
        self._groups: dict[int, list[Worker]] = {}
        self._fresh_servers: dict[int, ForkServer] = {}
        self._last_progress: dict[int, float] = {}
        self._unreported: set[int] = set()
        self._files: dict[int, list[Path]] = {}

    async def obey(self, order: Message) -> None:
        group = order["group"]
        match order["kind"]:
            case "start":
                seats = [order["common"] | Place(*place)._asdict() for place in order["own"]]
                await self._start(group, seats, order["env"])
            case "run":
                for worker in self._groups.get(group, ()):
                    worker.run(layers.find(order["layer"], self._known))
            case "halt":
                workers = self._groups.get(group, [])
                await asyncio.gather(*(worker.inspect() for worker in workers))
                self._mailbox.post("halted", group=group, ranks=[worker.evidence() for worker in workers])
            case "end":
                clean = await self._end(group)
                if not order["keep_logs"]:
                    self.delete_logs([group])
                self._mailbox.post("ended", group=group, clean=clean)

    async def watch(self) -> None:
        """Reports progress that came too soon after the last report, and an NCCL log that grows."""
        while True:
            await asyncio.sleep(_PROGRESS_INTERVAL)
            for group, workers in self._groups.items():
                if sum(worker.nccl_moved() for worker in workers) or group in self._unreported:
                    self._progress(group)

    async def dismiss(self) -> None:
        await asyncio.gather(*map(self._end, list(self._groups)))

    def delete_logs(self, groups: Sequence[int] = ()) -> None:
        """Those of `groups`, or all."""
        with contextlib.suppress(OSError):
            for file in (file for group in groups or list(self._files) for file in self._files.pop(group, ())):
                file.unlink(missing_ok=True)

    async def _start(self, group: int, seats: list[dict[str, Any]], env: dict[str, str | None]) -> None:
        here = {
            "node": self._job.node,
            "store_host": self._mailbox.store.address,
            "store_port": self._mailbox.store.port,
        }
        label = f"trial{group}." if group else ""
        workers = [Worker(seat | here, self._logs, label, lambda each: self._changed(group, each)) for seat in seats]
        self._groups[group] = workers
        self._files[group] = [file for worker in workers for file in worker.files]
        self._last_progress[group] = time.monotonic()
        server, failure = self._server, None
        if needs_fresh_interpreter(env):
            environ = {name: value for name, value in {**server.environ, **env}.items() if value is not None}
            server = self._fresh_servers[group] = ForkServer(environ, server.preload)
            failure = await server.import_failure(seats[0]["timeout"])
        if group not in self._groups:
            return
        for worker in workers:
            if failure:
                worker.seen = {"state": "raised", "cause": "import_failed", **failure}
            else:
                worker.start(server, env)
        if server is not self._server:
            self._mailbox.post("started", group=group)

    def _changed(self, group: int, worker: Worker) -> None:
        if group not in self._groups:
            return
        if worker.seen["state"] == "running":
            self._progress(group)
            return
        self._unreported.discard(group)
        self._last_progress[group] = time.monotonic()
        self._mailbox.post("result", group=group, ranks=[worker.evidence()])

    def _progress(self, group: int) -> None:
        interval = progress_interval(self._job.count, self._groups[group][0].seat["timeout"])
        if time.monotonic() - self._last_progress[group] < interval:
            self._unreported.add(group)
            return
        self._unreported.discard(group)
        self._last_progress[group] = time.monotonic()
        self._mailbox.post("progress", group=group)

    async def _end(self, group: int) -> bool:
        children = [worker.child for worker in self._groups.pop(group, ()) if worker.child]
        self._fresh_servers.get(group, self._server).wake()
        gone = await asyncio.gather(*(child.kill(_KILL_SECONDS) for child in children))
        if server := self._fresh_servers.pop(group, None):
            server.close()
        return all(gone)
