"""`explain` on what the installed torch really prints, so that a change in its wording is noticed."""

import socket
import subprocess

import pytest

from tests.support.logs import explain
from tests.support.runs import TORCHRUN, environment, free_port

JOB = """
import ctypes, os, sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    exec(sys.argv[1])
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
os._exit(0)  # gloo can abort while Python shuts down
"""


def diagnose(folder, fault, port):
    script = folder / "job.py"
    script.write_text(JOB)
    command = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", str(script), fault]
    job = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=240)
    failure = explain(folder, job.stdout).failure
    assert bool(failure) == bool(job.returncode), job.stdout.decode()
    return failure and (failure.cause, failure.ranks)


@pytest.mark.parametrize(
    ("fault", "answer"),
    [("pass", None), ("{}['label']", ("user_exception", [1])), ("ctypes.string_at(0)", ("native_crash", [1]))],
    ids=["healthy", "exception", "segfault"],
)
def test_a_fault_on_one_rank(fault, answer, tmp_path):
    assert diagnose(tmp_path, fault, free_port()) == answer


def test_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert diagnose(tmp_path, "pass", listener.getsockname()[1]) == ("port_in_use", [])
