"""NCCL's own account of a run: how to have it written to a file, and what to read from it.

The wording of the lines is that of NCCL 2.20 to 2.30.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preflight.words import printable, shorten

_SUBSYSTEMS = ["INIT", "BOOTSTRAP", "ENV", "NET", "GRAPH"]

_VERSION = re.compile(r"NCCL version (\d{1,3})\.(\d{1,3})\.\d{1,3}")
_MESSAGE = re.compile(r"NCCL (INFO|WARN) (.*)")
_STEPS = [
    (re.compile(r"Bootstrap ?: Using |cudaDriverVersion "), "setup"),
    (re.compile(r"Using network "), "bootstrap"),
    (re.compile(r"Bootstrap timings total"), "topology"),
    (re.compile(r" nRanks \d+ nNodes \d+ localRanks |Channel \d+/\d+ : |Trees \[|P2P Chunksize"), "connecting"),
    (re.compile(r" via (?:P2P|SHM|NET|COLLNET)/|Connected (?:all|NVLS|binomial) "), "connecting"),
    (re.compile(r"- Init COMPLETE|Init timings"), "complete"),
]
_START_SINCE_2_23 = re.compile(r"\[Rank \d+\] |ncclCommInitRank(?:Config|Scalable)")

_TRANSPORT = re.compile(r" via (?:(P2P|SHM)/|((?:COLL)?NET/[^/]{1,40})/\S*?(/GDRDMA|$))")
_RDMA_PORT = re.compile(r"\[\d+\] ?([^\s:]+:\d+)")
_SOCKET_INTERFACE = re.compile(r"\[\d+\]([^\s:]+):")
_NO_RDMA = re.compile(r"NET/IB : No device found|Failed to open libibverbs")
# What a stuck rank goes on writing.
_CHATTER = re.compile(r"retrying|^RAS |Got (?:non-fatal )?async (?:error )?event")
_HARMLESS_WARNING = re.compile(r"non-fatal async event|NET/OFI .*(?:nitializ|No eligible providers)")

_HEAD_BYTES = 128
_MOST_NAMES = 32


def capture_settings(path: Path, settings: Mapping[str, str]) -> dict[str, str]:
    """The variables that send a worker's NCCL log to `path`. They change what is logged and nothing else."""
    level = settings.get("NCCL_DEBUG", "").upper()
    asked = settings.get("NCCL_DEBUG_SUBSYS", "").upper() if level in ("INFO", "TRACE") else ""
    others = [name for name in asked.removeprefix("^").split(",") if name and name not in _SUBSYSTEMS]
    if asked.startswith("^"):
        subsystems = "^" + ",".join(others) if others else "ALL"
    else:
        subsystems = ",".join(_SUBSYSTEMS + others)
    return {
        "NCCL_DEBUG": "TRACE" if level == "TRACE" else "INFO",
        "NCCL_DEBUG_SUBSYS": subsystems,
        "NCCL_DEBUG_FILE": str(path.absolute()).replace("%", "%%"),  # NCCL expands %h and %p
    }


def init_step(line: str, version: tuple[int, int] | None) -> str | None:
    """The step that a rank is in after this line: setup, bootstrap, topology, connecting or complete."""
    if "- Init START" in line:
        # Up to 2.22 this line follows the bootstrap; since then it comes before.
        comes_first = version >= (2, 23) if version else _START_SINCE_2_23.search(line)
        return "bootstrap" if comes_first else "topology"
    return next((step for pattern, step in _STEPS if pattern.search(line)), None)


class NcclLog:
    """Follows one rank's log as it grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start_over()

    def _start_over(self) -> None:
        self._head = b""
        self._offset = 0
        self._version: tuple[int, int] | None = None
        self._initialised = False
        self._transports: set[str] = set()
        self._facts: dict[str, Any] = {}

    def advance(self) -> bool:
        """Reads what is new. True if there was more than retries."""
        grew = False
        try:
            with self.path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
                if not head.startswith(self._head):  # every process that opens the log truncates it
                    self._start_over()
                self._head = head
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._offset += len(line)
                    grew |= self._take(line.decode(errors="replace").strip())
        except OSError:
            pass  # NCCL creates the file at its first call
        return grew

    def summary(self) -> dict[str, Any]:
        """Plain JSON, holding only the keys that the log has told:

        version, step, warning (the first that NCCL did not outlive), retrying (what it is stuck on), transports,
        network (its name), rdma_ports and interfaces (what that network may use), no_rdma (why it found none).
        """
        return self._facts | ({"transports": sorted(self._transports)} if self._transports else {})

    def _take(self, line: str) -> bool:
        if version := _VERSION.search(line):
            self._version = int(version[1]), int(version[2])
            self._facts.setdefault("version", version[0].split()[-1])
        message = _MESSAGE.search(line)
        if not message:
            return bool(line)
        level, text = message[1], message[2]
        if level == "WARN" and not _HARMLESS_WARNING.search(text):
            self._facts.setdefault("warning", _brief(text))  # later ones are its consequences
        if _CHATTER.search(text):
            if "retrying" in text:
                self._facts["retrying"] = _brief(text)
            return False
        if level == "INFO":
            self._take_step(text)
            self._take_network(text)
        return True

    def _take_step(self, text: str) -> None:
        step = init_step(text, self._version)
        if step is None:
            return
        if step != "connecting":
            self._initialised = step == "complete"
        elif self._initialised and text.startswith("Connected"):  # since 2.22, it connects at first use
            step = "complete"
        self._facts["step"] = step
        self._facts.pop("retrying", None)
        if step == "complete":
            self._facts.pop("warning", None)

    def _take_network(self, text: str) -> None:
        if via := _TRANSPORT.search(text):
            self._transports.add(via[1] or printable(via[2] + via[3]))
        elif text.startswith(("NVLS comm ", "Connected NVLS tree")):
            self._transports.add("NVLS")
        elif text.startswith("Using network "):
            self._facts["network"] = _brief(text.removeprefix("Using network "))
        elif text.startswith("NET/IB : Using"):
            self._facts["rdma_ports"] = _RDMA_PORT.findall(text)[:_MOST_NAMES]
        elif text.startswith("NET/Socket : Using"):
            self._facts["interfaces"] = _SOCKET_INTERFACE.findall(text)[:_MOST_NAMES]
        elif _NO_RDMA.search(text):
            self._facts.setdefault("no_rdma", _brief(text))


def _brief(text: str) -> str:
    return shorten(printable(text), 240)
