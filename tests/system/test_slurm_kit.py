"""slurm/'s scripts as they ship, with the real preflight and torchrun on a real Slurm."""

import re
import sys
from pathlib import Path

import pytest

from preflight.hostlist import expand
from tests.support import runs
from tests.support.slurm_jobs import drained, health_check, run_job

QUICK = {"PREFLIGHT_ONLY": "network", "PREFLIGHT_DIAGNOSE": 0}

TRAIN = """
import os, socket, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
os.write(1, f"trained {sys.argv[1:]} on {socket.gethostname()} with {int(total)} ranks\\n".encode())
dist.destroy_process_group()
os._exit(0)  # gloo can abort while Python shuts down
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


def trained_on(job):
    return sorted(re.findall(r"trained \['two words'\] on (\w+) with 2 ranks", job.output))


def test_the_gate_starts_the_job_on_good_nodes_only(make_lab, folder):
    lab = make_lab(2, slurm=True)
    job = run_job(lab, folder, "gate.sbatch", "train.py", "two words", env=QUICK)
    assert (job.exit_code, trained_on(job)) == (0, lab.nodes), job.output

    lab.firewall("node2", "reject")
    job = run_job(lab, folder, "gate.sbatch", "train.py", "two words", env=QUICK)
    assert (job.exit_code, job.restarts, trained_on(job), drained(lab)) == (3, 0, [], {}), job.output
    assert "preflight: exclude=node2 reason=blocked_ports: " in job.output


def test_self_heal_trains_on_the_two_good_nodes_of_three(make_lab, folder):
    lab = make_lab(3, slurm=True)
    lab.firewall("node2", "reject")
    nowhere = {"PREFLIGHT_OUT": "/proc/nowhere"}  # no report folder at all, let alone a shared one
    job = run_job(lab, folder, "self-heal.sbatch", "train.py", "two words", env=QUICK | nowhere)
    assert (job.exit_code, job.restarts, expand(job.excluded)) == (0, 1, ["node2"]), job.output
    assert trained_on(job) == ["node1", "node3"]
    assert not drained(lab)


def test_self_heal_stops_at_a_fault_that_other_nodes_would_share(make_lab, folder):
    lab = make_lab(3, slurm=True)
    job = run_job(lab, folder, "self-heal.sbatch", "train.py", env=QUICK | {"GLOO_SOCKET_IFNAME": "ib0"})
    assert (job.exit_code, job.restarts) == (1, 0), job.output
    assert "wrong_interface" in job.output


def test_the_verdict_survives_kill_on_bad_exit(make_lab, folder):
    """A rank dies on a node that does not print, with another task beside it."""
    lab = make_lab(2, slurm=True)
    crash = runs.plant(folder, {"at": "broadcast", "do": "segfault", "when": "rank == 3"})
    options = ["--only", "broadcast", "--diagnose", 0, "--out", "out"]
    env = crash | {"SLURM_KILL_BAD_EXIT": 1}
    job = run_job(lab, folder, "smoke.sbatch", *options, sbatch=["--ntasks-per-node=2"], env=env)
    report = runs.read_report(folder / "out")
    assert (report["failure"]["cause"], report["failure"]["ranks"]) == ("native_crash", [3])
    assert job.exit_code == report["exit_code"], job.output
    assert f"native_crash: {report['failure']['summary']}" in job.output


def test_draining_gives_slurm_our_reason(make_lab, folder):
    lab = make_lab(3, slurm=True)
    lab.loopback_name("node3")
    job = run_job(lab, folder, "drain.sbatch", sbatch=["--nodelist=node[1-3]"], env=QUICK | {"DRAIN": "yes"})
    ((node, reason),) = drained(lab).items()
    assert (job.exit_code, node) == (3, "node3"), job.output
    assert reason.startswith("preflight: loopback_hostname: the host name of node3 resolves to 127.0.1.1")


def test_the_health_check_passes_a_good_node_with_a_jobs_variables_set(make_lab, folder):
    lab = make_lab(1)
    script = health_check(folder, Path(sys.executable).with_name("preflight"), "yes")
    lab.run("node1", ["env", "-i", "SLURM_SCRIPT_CONTEXT=epilog_slurmd", "SLURM_JOB_GPUS=0", script])
    assert " status 0: PASS " in (folder / "logs/node1.log").read_text()
