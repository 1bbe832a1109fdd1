"""preflight's bus bandwidth against a bare all-reduce loop, and against a link of known rate. Needs root.

    python -m benchmarks.bandwidth [ROUNDS]

Two hosts of the lab, a rank each, 16 MiB. The two take turns, and medians are compared. Exits 1 if a goal is missed.
"""

import statistics
import sys
import tempfile

from benchmarks.table import Table
from tests.support.lab import Lab
from tests.support.runs import PREFLIGHT, read_report, run_on_hosts

MEGABITS = 400
LOOP = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
data = torch.zeros(2**22)
dist.all_reduce(data)
dist.barrier()
started = time.perf_counter()
for _ in range(20):
    dist.all_reduce(data)
print(2**24 * 20 / (time.perf_counter() - started) / 1e9)  # with two ranks, bus and algorithm bandwidth are equal
dist.barrier()
sys.stdout.flush()
dist.destroy_process_group()
os._exit(0)  # gloo can abort while Python shuts down
"""


def on_both(lab, command):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": 29500, "OMP_NUM_THREADS": 1}
    results = run_on_hosts(lab, lambda node: ["env", f"RANK={lab.nodes.index(node)}", *command], job)
    assert results["node1"].code == 0, results["node1"].output
    return results["node1"].stdout


def medians(lab, rounds):
    ours, bare = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as out:
            on_both(lab, [*PREFLIGHT, "--only", "all_reduce", "--out", out])
            ours.append(read_report(out)["bandwidth"][-1]["busbw_gbps"])
        bare.append(float(on_both(lab, [sys.executable, "-c", LOOP]).split()[-1]))
    return statistics.median(ours), statistics.median(bare)


def main(rounds):
    table = Table("link", "preflight, GB/s", "against", "GB/s", "ratio")

    def compare(link, ours, against, theirs):
        ratio = ours / theirs
        table.add(link, f"{ours:.4g}", against, f"{theirs:.4g}", f"{ratio:.2f}", met=abs(ratio - 1) <= 0.1)

    with Lab(2) as lab:
        ours, bare = medians(lab, rounds)
        compare("unlimited", ours, "a bare loop", bare)
        lab.limit_rate("node2", f"{MEGABITS}mbit")
        ours, bare = medians(lab, min(rounds, 3))
        compare(f"{MEGABITS} Mbit/s", ours, "a bare loop", bare)
        compare(f"{MEGABITS} Mbit/s", ours, "the link's rate", MEGABITS / 8000)
    return table.exit_code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 9))
