"""Real hosts on default deadlines: the largest jobs that one machine holds, and hand-overs in a row. Needs root.

    python -m benchmarks.hosts [HANDOVERS]

Exits 1 if a run fails.
"""

import sys
import tempfile
import time

from benchmarks.table import Table
from tests.support.lab import Lab
from tests.support.runs import PREFLIGHT, c10d_torchrun, read_report, run, run_on_hosts, static_torchrun

# It needs torchrun's store, and fails if it finds ours.
JOB = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
assert not dist.TCPStore("node1", 29500).check(["preflight/inbox/0"])
dist.barrier()
print("trained", flush=True)
dist.destroy_process_group()
os._exit(0)  # gloo can abort while Python shuts down
"""


def large_job(table, hosts, ranks, out):
    with Lab(hosts) as lab:
        lab.start_slurm()
        started = time.monotonic()
        srun = ["srun", f"--nodes={hosts}", f"--ntasks-per-node={ranks}", *PREFLIGHT, "--out", out]
        result = run(lab.command("node1", srun), seconds=900)
    report = read_report(out)
    passed = result.code == 0 and report["world_size"] == hosts * ranks and not report["warnings"]
    outcome = "passed" if passed else result.output
    table.add(f"srun preflight, {hosts} hosts x {ranks}", outcome, f"{time.monotonic() - started:.0f}", met=passed)


def hand_overs(table, name, torchrun, times, out):
    with Lab(2) as lab:
        started, good = time.monotonic(), 0
        job = ["--no-python", sys.executable, "-c", JOB]
        for _ in range(times):
            results = run_on_hosts(lab, lambda node: [*PREFLIGHT, "--out", out, "--", *torchrun(lab, node), *job])
            if all(result.code == 0 and "trained" in result.stdout for result in results.values()):
                good += 1
            else:
                print(*(result.output for result in results.values()), file=sys.stderr)
    seconds = f"{(time.monotonic() - started) / times:.0f}"
    table.add(f"preflight -- torchrun, {name}, 2 hosts", f"{good} of {times} trained", seconds, met=good == times)


def main(times, out):
    table = Table("run", "outcome", "seconds a run")
    large_job(table, 16, 1, out)
    large_job(table, 4, 4, out)
    if times:
        hand_overs(table, "static", static_torchrun, times, out)
        hand_overs(table, "c10d", lambda lab, _: c10d_torchrun(lab), times, out)
    return table.exit_code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20, scratch))
