"""The command behind `--`: the job that it describes, and becoming it."""

import contextlib
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from preflight.errors import UsageError
from preflight.launch import job as jobs
from preflight.launch.job import ANY_LOCAL_PORT, C10d, Endpoint, Environ, Job

_PYTHON = re.compile(r"python[\d.]*")
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")


def check_runnable(command: Sequence[str], environ: Environ) -> None:
    if jobs.under_torchrun(environ):
        raise UsageError(
            "`-- COMMAND` does not work under torchrun: put preflight in front, `preflight -- torchrun ...`"
        )
    if not command:
        raise UsageError("nothing follows `--`: give the command to run if the check passes")
    if not shutil.which(command[0]):
        raise UsageError(f"cannot run {command[0]!r}: there is no such program, or it is not executable")


def caveats(command: Sequence[str]) -> list[str]:
    """The layers run on this interpreter's torch, which need not be the command's."""
    program = shutil.which(command[0]) if command else None
    with contextlib.suppress(OSError):
        if program:
            with open(program, "rb") as file:
                start = file.readline(512).decode(errors="replace")
            python = Path(start[2:].strip() if start.startswith("#!") else program).absolute()
            if _PYTHON.fullmatch(python.name) and not python.parent.samefile(Path(sys.executable).parent):
                return [f"The job runs on {python}, which was not tested. This is {sys.executable}."]
    return []


def as_torchrun(command: Sequence[str]) -> tuple[str, list[str]] | None:
    """torchrun's module and its arguments, if the command is torchrun by any of its names."""
    program, *arguments = command
    if Path(program).name == "torchrun":
        return _TORCHRUN_MODULES[0], arguments
    if not _PYTHON.fullmatch(Path(program).name):
        return None
    while arguments and arguments[0].startswith("-"):
        flag = arguments.pop(0)
        if match := re.fullmatch(r"-[bBdEiIOPqRsSuvx]*([mcWX])(.*)", flag):
            value = match[2] or (arguments.pop(0) if arguments else "")
            if match[1] in "mc":
                return (value, arguments) if match[1] == "m" and value in _TORCHRUN_MODULES else None
    return None


def torchrun_job(launch: dict[str, Any], environ: Environ) -> Job:
    """The job that torchrun will form, from what torchrun_parser.parse found."""
    job = Job("torchrun", jobs.node_name(environ), 0, 1, ANY_LOCAL_PORT, local_rank=0, ranks=launch["ranks"])
    if launch["backend"] == "standalone":
        return job
    if "host" not in launch:  # etcd or a file: meet as the outer launcher would
        return replace(jobs.from_environ(environ), local_rank=0, ranks=launch["ranks"])
    tasks = jobs.slurm_tasks(environ)
    job = replace(
        job,
        count=launch["nodes"],
        endpoint=Endpoint(launch["host"], (launch["port"],), launch.get("id", "")),
        expected=tasks,
    )
    if launch["backend"] == "static":
        return replace(job, index=launch["node_rank"])
    fewest = launch["fewest_nodes"]
    if fewest <= sum(tasks.values()) <= job.count:  # no need to wait for nodes that srun never started
        job = replace(job, count=sum(tasks.values()))
    return replace(job, index=None, c10d=C10d(launch["address"], launch["recognises"], fewest))


def become(command: Sequence[str]) -> NoReturn:
    """Replaces this process, undoing what Python changed at its start."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environ = dict(os.environb)
    with contextlib.suppress(OSError):  # in the C locale, Python adds LC_CTYPE
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        environ = {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
