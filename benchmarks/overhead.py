"""What preflight costs, against the check written by hand and against importing torch.

    python -m benchmarks.overhead [ROUNDS]

The commands take turns, and medians are compared. Memory is sampled in runs of its own. Exits 1 if a goal is missed.
"""

import compileall
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.table import Table
from tests.support.runs import PREFLIGHT, ROOT, TORCHRUN, Process

BY_HAND = ROOT / "benchmarks/by_hand.py"
IMPORT_ALL = "import torch, torch.nn.parallel, torch.distributed.fsdp, torch._dynamo"  # the first step imports dynamo


def torchrun(ranks):
    return [*TORCHRUN, "--standalone", "--nproc-per-node", ranks]


def seconds(command):
    started = time.perf_counter()
    with contextlib.closing(Process(command)) as process:
        code, elapsed = process.popen.wait(), time.perf_counter() - started
        assert code in (0, 1) if "explain" in command else code == 0, process.output
    return elapsed


def peak_megabytes(command):
    """Proportional set size, summed over the command's processes."""
    peak = 0
    with contextlib.closing(Process(command)) as process:
        while process.popen.poll() is None:
            with contextlib.suppress(psutil.Error):
                top = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_full_info().pss for each in (top, *top.children(recursive=True))))
            time.sleep(0.05)
    return peak / 1e6


def main(rounds, folder):
    for source in ("preflight", "probes"):  # as pip does, and has done for torch
        compileall.compile_dir(ROOT / source, quiet=1)
    check = [*PREFLIGHT, "--out", folder]
    (folder / "job.log").write_text("[rank1]: RuntimeError: CUDA error: invalid device ordinal\n")
    commands = {
        "by hand, 4 ranks": [*torchrun(4), BY_HAND],
        "torchrun -m preflight, 4 ranks": [*torchrun(4), *check[1:]],
        "by hand, 8 ranks": [*torchrun(8), BY_HAND],
        "preflight -- torchrun, 8 ranks": [*check, "--", *torchrun(8)],
        "import torch, DDP and FSDP2": [sys.executable, "-c", IMPORT_ALL],
        "preflight": check,
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [*PREFLIGHT, "--help"],
        "explain": [*PREFLIGHT, "explain", folder / "job.log"],
        "show": [*PREFLIGHT, "show", folder],
        "diff": [*PREFLIGHT, "diff", folder, folder],
    }
    times = [{name: seconds(command) for name, command in commands.items()} for _ in range(rounds)]
    median = {name: statistics.median(each[name] for each in times) for name in commands}
    table = Table("command", "measured", "against", "measured", "ratio", "at most")
    for ours, theirs, most in [
        ("torchrun -m preflight, 4 ranks", "by hand, 4 ranks", 1.15),
        ("preflight -- torchrun, 8 ranks", "by hand, 8 ranks", 0.4),
        ("preflight", "import torch, DDP and FSDP2", 1.5),
        *((name, "import torch", 0.1) for name in ("--help", "explain", "show", "diff")),
    ]:
        ratio = median[ours] / median[theirs]
        table.add(
            ours, f"{median[ours]:.2f} s", theirs, f"{median[theirs]:.2f} s", f"{ratio:.2f}", most, met=ratio <= most
        )
    ours, theirs = "preflight -- torchrun, 8 ranks", "by hand, 8 ranks"
    less, more = peak_megabytes(commands[ours]), peak_megabytes(commands[theirs])
    table.add(ours, f"{less:.0f} MB", theirs, f"{more:.0f} MB", f"{less / more:.2f}", 1, met=less < more)
    return table.exit_code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 5, Path(scratch)))
