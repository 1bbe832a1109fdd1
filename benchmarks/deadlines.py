"""The seconds from a fault to its printed verdict, with four ranks on this machine.

    python -m benchmarks.deadlines

A crash must be reported within 5 s, and a hang within --timeout + 5 s. Exits 1 if one is not.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import Table
from tests.support.runs import PREFLIGHT, Process, fired_at, plant, wait_for

TIMEOUT = 5
LIMITS = {"segfault": 5, "SIGKILL": 5, "raise": 5, "wrong_element": 5, "SIGSTOP": TIMEOUT + 5, "stall": TIMEOUT + 5}


def seconds_to_verdict(action, folder):
    env = plant(folder, {"at": "broadcast", "do": action, "when": "rank == 2"})
    options = ["--ranks", 4, "--only", "broadcast", "--timeout", TIMEOUT, "--diagnose", 0, "--out", folder]
    with contextlib.closing(Process([*PREFLIGHT, *options], env)) as process:
        wait_for(lambda: "FAIL broadcast" in process.output)
        return time.time() - fired_at(folder)


def main():
    table = Table("fault", "seconds", "at most")
    for action, most in LIMITS.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds = seconds_to_verdict(action, Path(folder))
        table.add(action, f"{seconds:.1f}", most, met=seconds <= most)
    return table.exit_code


if __name__ == "__main__":
    sys.exit(main())
