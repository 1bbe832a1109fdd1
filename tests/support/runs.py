"""Running the real command, with faults planted from outside, and reading what it leaves."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
PREFLIGHT = [sys.executable, "-m", "preflight"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_OUTER_JOB = re.compile(r"(PREFLIGHT|SLURM|NCCL|GLOO|PET|OMPI|PMI|MASTER|TORCHELASTIC)_.*|(LOCAL_)?RANK|WORLD_SIZE")


def environment(**extra):
    """This process's variables, less any launcher's. No GPU is visible, so that `auto` means gloo on any machine."""
    kept = {name: value for name, value in os.environ.items() if not _OUTER_JOB.fullmatch(name)}
    # torch looks up the name of each store that it dials, and a lost answer would outlast the tests' short deadlines.
    env = {**kept, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "RES_OPTIONS": "timeout:1 attempts:1", **extra}
    return {name: str(value) for name, value in env.items() if value is not None}


def plant(folder, *faults):
    """Variables that plant faults, each a dict.

    at:   import, init_process_group, ddp, fully_shard, or any function of torch.distributed
    do:   segfault, SIGKILL, SIGSTOP, stall, pause, raise, exit; in a collective also skip, wrong_input,
          wrong_element, nan; in ddp also extra_parameter, other_shape, nan; at import also other_version
    when: an expression in rank, local_rank, world_size, node, env and callers (the stack, as text)
    once: true for a fault that strikes only once
    """
    filled = [{"when": "True", "once": False, "marker": str(folder / "fired"), **fault} for fault in faults]
    path = os.pathsep.join([str(Path(__file__).parent / "plant"), str(ROOT)])
    return {"PYTHONPATH": path, "PLANTED_FAULTS": json.dumps(filled)}


def fired_at(folder):
    """When a fault planted with this folder first struck. Raises if it never did."""
    return float((folder / "fired").read_text().split()[0])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def read_report(out, node=None):
    return json.loads((Path(out) / (f"report.{node}.json" if node else "report.json")).read_text())


def statuses(report):
    return {layer["name"]: layer["status"] for layer in report["layers"]}


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Process:
    """A command in the background. All that it starts carries a tag, by which `survivors` finds it."""

    def __init__(self, argv, env=None, **options):
        self.tag = os.urandom(8).hex()
        self._files = contextlib.ExitStack()
        self._streams = [self._files.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2)]  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._streams[0], "stderr": self._streams[1]}
        env = environment(**(env or {}), TEST_PROCESS_TAG=self.tag)
        self.popen = subprocess.Popen(list(map(str, argv)), env=env, **streams | options)
        self.pid = self.popen.pid

    def _read(self):
        return [os.pread(stream.fileno(), 2**26, 0).decode(errors="replace") for stream in self._streams]

    @property
    def output(self):
        return "".join(self._read())

    def wait(self, seconds=240):
        try:
            return Result(self.popen.wait(seconds), *self._read())
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROCESS_TAG") == self.tag and process.status() != "zombie":
                    found.append(process)
        return found

    def close(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.wait()
        self._files.close()


def run(argv, env=None, seconds=240, **options):
    """Runs a command to its end, and checks that it leaves no process behind."""
    with contextlib.closing(Process(argv, env, **options)) as process:
        result = process.wait(seconds)
        wait_for(lambda: not process.survivors(), 10, "the run's processes to end")
        return result


def run_on_hosts(lab, argv_for, env=None, nodes=None, seconds=240):
    """Runs `argv_for(node)` on each host at once, and returns the results by node."""
    with contextlib.ExitStack() as stack:
        processes = {
            node: stack.enter_context(
                contextlib.closing(Process(lab.command(node, list(map(str, argv_for(node)))), env))
            )
            for node in nodes or lab.nodes
        }
        results = {node: process.wait(seconds) for node, process in processes.items()}
        wait_for(lambda: not any(each.survivors() for each in processes.values()), 10, "the run's processes to end")
        return results


def static_torchrun(lab, node, ranks=1, nodes=None):
    """torchrun's command line for a host of the lab. Behind `preflight --`, it costs one import of torch a host."""
    shape = ["--nnodes", nodes or len(lab.nodes), "--nproc-per-node", ranks, "--node-rank", lab.nodes.index(node)]
    return [*TORCHRUN, *shape, "--master-addr", "node1", "--master-port", 29500]


def c10d_torchrun(lab, ranks=1, nodes=None, endpoint="node1:29500"):
    shape = ["--nnodes", nodes or len(lab.nodes), "--nproc-per-node", ranks]
    return [*TORCHRUN, *shape, "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "job"]
