"""Where a run's words go: to the terminal, and to the launcher. Failing to write never changes a verdict."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from preflight.report import text


def say(lines: Iterable[str]) -> None:
    lines = list(lines)
    if not _write(sys.stdout, lines):
        _write(sys.stderr, lines)


def mention(progress: str) -> None:
    """Progress goes to standard error, so that standard output holds the report alone."""
    _write(sys.stderr, [f"  ... {progress}"])


def _write(stream: TextIO | None, lines: list[str]) -> bool:
    if stream is None:
        return False
    colour = text.wants_colour(stream)
    data = "".join(text.paint(line, colour) + "\n" for line in lines).encode(stream.encoding, "backslashreplace")
    try:
        while data:  # unbuffered, so that a failed write leaves nothing to fail again at exit
            data = data[os.write(stream.fileno(), data) :]
    except OSError:
        return False
    return True


def tell_launcher(lines: list[str]) -> None:
    """torchrun shows its error file under "Root Cause", and Kubernetes its termination log in the pod's status."""
    message = "\n".join(lines).strip()
    with contextlib.suppress(OSError):
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            extra = {"py_callstack": message, "timestamp": str(int(time.time()))}
            Path(error_file).write_text(json.dumps({"message": {"message": message, "extraInfo": extra}}))
    with contextlib.suppress(OSError):
        if "KUBERNETES_SERVICE_HOST" in os.environ and Path("/dev/termination-log").exists():
            Path("/dev/termination-log").write_bytes(message.encode(errors="replace")[:4096])
