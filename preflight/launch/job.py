"""This process's place in its job, from the variables that launchers set."""

import contextlib
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from preflight import hostlist
from preflight.errors import UsageError

Environ = Mapping[str, str]

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps start no peers
_MPI_VARIABLES = (  # rank, size, local rank, local size
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Without these, a process is in no job.
RANK_VARIABLES = {
    "RANK",
    "LOCAL_RANK",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    *(name for row in _MPI_VARIABLES for name in row),
}


@dataclass(frozen=True)
class Endpoint:
    """Where the supervisors meet."""

    host: str
    ports: tuple[int, ...]  # several where we chose them, in case one is taken; 0 for any
    job_id: str = ""  # tells this job's store from another's on the same port
    served: bool = False  # torchrun's agent has a store there already


@dataclass(frozen=True)
class C10d:
    """What torchrun's c10d rendezvous would make of this node."""

    address: str  # the name by which it tells peers to reach it
    recognises_endpoint: bool
    fewest_nodes: int


@dataclass(frozen=True)
class Job:
    launcher: str
    node: str
    index: int | None  # among the supervisors; c10d gives none
    count: int
    endpoint: Endpoint
    local_rank: int | None = None  # of its first rank; None leaves it to the lead
    ranks: int | None = 1  # that it starts; None is one per visible GPU
    expected: dict[str, int] = field(default_factory=dict)  # supervisors by node, where the scheduler says
    restart: int = 0
    c10d: C10d | None = None
    caveats: tuple[str, ...] = ()


ANY_LOCAL_PORT = Endpoint("127.0.0.1", (0,))


@dataclass(frozen=True)
class _Place:
    """What one launcher's variables say."""

    launcher: str
    index: int
    count: int
    local_rank: int | None = None
    ranks: int | None = 1
    first_host: str | None = None
    job_id: str = ""


def node_name(environ: Environ) -> str:
    return environ.get("SLURMD_NODENAME") or socket.gethostname()


def under_torchrun(environ: Environ) -> bool:
    return "TORCHELASTIC_RUN_ID" in environ and "RANK" in environ


def shares_output(environ: Environ) -> bool:
    """Whether every node's output reaches one terminal or file."""
    return _in_slurm_step(environ) or any(rank in environ for rank, *_ in _MPI_VARIABLES)


def is_first_on_node(environ: Environ) -> bool:
    """Never raises, since it decides who reports a bad variable."""
    names = ["LOCAL_RANK", *(local for _, _, local, _ in _MPI_VARIABLES), "SLURM_LOCALID"]
    value = next((environ[name] for name in names if name in environ), "0")
    return not value.isdecimal() or int(value) == 0


def alone(environ: Environ) -> Job:
    return Job("local", node_name(environ), 0, 1, ANY_LOCAL_PORT, local_rank=0, ranks=None)


def from_environ(environ: Environ) -> Job:
    """The innermost launcher counts: torchrun or RANK, then MPI, then srun."""
    places = [place for read in (_torch_place, _mpi_place, _slurm_place) if (place := read(environ))]
    if not places:
        larger = (name for name in ("WORLD_SIZE", "SLURM_JOB_NUM_NODES") if environ.get(name, "1") not in ("", "1"))
        said = [
            f"{name} is {environ[name]}, but no launcher gave a rank. Only this node was tested." for name in larger
        ]
        return replace(alone(environ), caveats=tuple(said[:1]))
    place = places[0]
    for outer in places[1:]:
        # RANK copied from srun's variables, or PMI's set by srun: the outer launcher knows more about the same tasks.
        if place.launcher != "torchrun" and (outer.index, outer.count) == (place.index, place.count):
            place = replace(outer, local_rank=outer.local_rank if place.local_rank is None else place.local_rank)
    return Job(
        launcher=place.launcher,
        node=node_name(environ),
        index=place.index,
        count=place.count,
        endpoint=_endpoint(environ, place),
        local_rank=place.local_rank,
        ranks=place.ranks,
        expected=slurm_tasks(environ) if place.launcher == "srun" else {},
        restart=_number(environ, "TORCHELASTIC_RESTART_COUNT") or 0,
    )


def slurm_tasks(environ: Environ) -> dict[str, int]:
    """How many tasks srun started on each node, in the step's order."""
    if not _in_slurm_step(environ) or not (nodes := _hosts(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")):
        return {}
    spec = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    tasks = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", spec) for _ in range(int(times or 1))]
    if len(tasks) != len(nodes):
        tasks = [max(1, (_number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1) // len(nodes))] * len(nodes)
    return dict(zip(nodes, tasks, strict=True))


def _torch_place(environ: Environ) -> _Place | None:
    if (rank := _number(environ, "RANK")) is None:
        return None
    if (size := _number(environ, "WORLD_SIZE")) is None:
        if shares_output(environ):
            return None
        raise UsageError("RANK is set but WORLD_SIZE is not: set both, or neither to check this machine alone")
    _check_range("RANK", rank, "WORLD_SIZE", size)
    local_rank = _number(environ, "LOCAL_RANK")
    if under_torchrun(environ):
        return _Place("torchrun", rank, size, local_rank)
    pods = environ.get("PET_NNODES", "")
    if local_rank is None and pods.isdecimal() and rank < int(pods) and size % int(pods) == 0:
        # Kubeflow: RANK counts pods, and WORLD_SIZE counts pods or, in newer versions, their processes.
        return _Place("env", rank, int(pods), 0, ranks=size // int(pods) if size > int(pods) else None)
    return _Place("env", rank, size, local_rank)


def _mpi_place(environ: Environ) -> _Place | None:
    present = [names for names in _MPI_VARIABLES if names[0] in environ]
    if not present:
        return None
    names = max(present, key=lambda names: names[2] in environ)
    rank, size, local_rank, local_size = (_number(environ, name) for name in names)
    hosts = _pbs_hosts(environ) or _hosts(environ, "SLURM_JOB_NODELIST")
    size = size or len(hosts) * (local_size or 0)
    if rank is None or not size:
        raise UsageError(f"{names[0]} is set but {names[1]} is not, so the job's size is unknown")
    _check_range(names[0], rank, names[1], size)
    ids = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID", "PBS_JOBID", "SLURM_JOB_ID")
    job_id = next((environ[name] for name in ids if name in environ), "")
    first_host = "127.0.0.1" if local_size == size else next(iter(hosts), None)
    return _Place("mpi", rank, size, local_rank, None if local_size == 1 else 1, first_host, job_id)


def _slurm_place(environ: Environ) -> _Place | None:
    if not _in_slurm_step(environ):
        return None
    rank, size = _number(environ, "SLURM_PROCID") or 0, _number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    _check_range("SLURM_PROCID", rank, "SLURM_NTASKS", size)
    tasks = slurm_tasks(environ)
    first_host = "127.0.0.1" if len(tasks) == 1 else next(iter(tasks), None)
    job_id = f"{environ.get('SLURM_JOB_ID')}.{_slurm_step(environ)}"
    ranks = None if size == 1 or tasks.get(node_name(environ)) == 1 else 1
    return _Place("srun", rank, size, _number(environ, "SLURM_LOCALID"), ranks, first_host, job_id)


def _slurm_step(environ: Environ) -> str:
    return environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID", "")


def _in_slurm_step(environ: Environ) -> bool:
    step = _slurm_step(environ)
    return "SLURM_PROCID" in environ and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _endpoint(environ: Environ, place: _Place) -> Endpoint:
    host, port = environ.get("MASTER_ADDR", "").strip("[]") or place.first_host, _number(environ, "MASTER_PORT")
    served = place.launcher == "torchrun" and environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if port is not None and not 0 < port < 2**16:
        raise UsageError(f"MASTER_PORT is {port}, but a port is between 1 and 65535")
    if place.count == 1 and not served and port is None:
        return ANY_LOCAL_PORT
    if not host:
        how = "mpirun -x MASTER_ADDR=HOST" if place.launcher == "mpi" else "export MASTER_ADDR=HOST"
        raise UsageError(f"MASTER_ADDR is not set, so the ranks cannot meet: name rank 0's host with `{how}`")
    if port:
        return Endpoint(host, (port,), served=served)
    seed = zlib.crc32(place.job_id.encode())
    return Endpoint(host, tuple(20000 + (seed + 3001 * n) % 9000 for n in range(3)), place.job_id)  # below 29400


def _number(environ: Environ, *names: str) -> int | None:
    for name in filter(environ.get, names):
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", environ[name]):
            if name == "LOCAL_RANK" and environ[name] == "-1":  # "not distributed", by a common convention
                continue
            raise UsageError(f"{name} is {environ[name]!r}, but must be a whole number")
        return int(environ[name])
    return None


def _check_range(rank_name: str, rank: int, size_name: str, size: int) -> None:
    if rank >= size:
        raise UsageError(f"{rank_name} is {rank}, but must be less than {size_name}, which is {size}")


def _hosts(environ: Environ, *names: str) -> list[str]:
    for name in filter(environ.get, names):
        try:
            return hostlist.expand(environ[name])
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
    return []


def _pbs_hosts(environ: Environ) -> list[str]:
    with contextlib.suppress(KeyError, OSError, ValueError):
        return list(dict.fromkeys(Path(environ["PBS_NODEFILE"]).read_text().split()))
    return []
