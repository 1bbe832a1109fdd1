"""Whether a job should have GPUs, and which one is a rank's. Nothing here initialises CUDA."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from preflight.host import pci, sysfs
from preflight.host.sysfs import ROOT

_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_NODE")
_SLURM_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # "0" is one GPU here
_SLURM_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")


def expected(environ: Mapping[str, str], root: Path = ROOT) -> str | None:
    """Why this job has or expects GPUs, or None. A GPU node whose driver is dead must not pass as a CPU node."""
    return _grant(environ) or (None if hidden(environ) else _shown(root))


def hidden(environ: Mapping[str, str]) -> bool:
    """CUDA reads its list up to the first entry that names no device, so "", "-1" and "none" hide them all."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not re.match(r"\s*(?:\+?\d|GPU-|MIG-)", visible)


def granted(environ: Mapping[str, str]) -> int | None:
    """How many GPUs the scheduler says that it gave the job on this node."""
    number = environ.get("SLURM_GPUS_ON_NODE", "")
    return int(number) if re.fullmatch(r"[0-9]{1,6}", number) else None


def index_for(local_rank: int, visible: int, environ: Mapping[str, str]) -> int | None:
    """Which of its visible GPUs a rank takes, or None if there is none for it."""
    is_slurm_task = environ.get("SLURM_LOCALID") == str(local_rank)
    has_its_own = is_slurm_task and any(_binds_gpus(name, environ.get(name, "")) for name in _SLURM_BINDINGS)
    if visible == 1 or (visible and has_its_own):
        return local_rank % visible  # if ranks turn out to share it, their UUIDs will tell
    return local_rank if local_rank < visible else None


def driver_version(root: Path = ROOT) -> str | None:
    """That of the kernel module."""
    if version := sysfs.text(root / "sys/module/nvidia/version"):
        return version
    if match := re.search(r"NVRM.* (\d+\.\d+(?:\.\d+)?) ", sysfs.text(root / "proc/driver/nvidia/version") or ""):
        return match[1]
    from preflight.host import nvml  # not at the top: the supervisor imports this file, and has no use for NVML

    return nvml.driver().version


def _binds_gpus(name: str, value: str) -> bool:
    return bool(value) and "none" not in value and ("GPU" in name or "gpu" in value)


def _grant(environ: Mapping[str, str]) -> str | None:
    for name in _SLURM_COUNTS:
        if re.search(r"(?:^|:)0*[1-9][0-9]*$", environ.get(name, "")):
            return f"Slurm granted GPUs ({name}={environ[name]})"
    for name in _SLURM_LISTS:
        if environ.get(name):
            return f"Slurm granted GPUs ({name}={environ[name]})"
    # Not "all": CUDA images set that wherever they run.
    if environ.get("NVIDIA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-")):
        return "the container was granted GPUs (NVIDIA_VISIBLE_DEVICES)"
    return None


def _shown(root: Path) -> str | None:
    if files := [file for file in sysfs.children(root / "dev") if re.fullmatch(r"nvidia\d+", file.name)]:
        # access() obeys the cgroup with which a scheduler fences off other jobs' GPUs, and does not wake the driver.
        ours = [file for file in files if os.access(file, os.R_OK | os.W_OK)]
        return f"the node has /dev/{ours[0].name}" if ours else None
    if os.path.exists(root / "dev/dxg") and os.path.exists(root / "usr/lib/wsl/lib/libcuda.so.1"):
        return "WSL offers an NVIDIA GPU"
    # The device files appear at first use. A container that was given no GPU has neither them nor the driver's tools.
    has_tools = os.path.exists(root / "usr/bin/nvidia-smi")
    for address, driver in pci.nvidia_gpus(root).items():
        if driver is None or (has_tools and driver in ("nvidia", "nouveau")):
            return f"the node has an NVIDIA GPU at {address}"
    return None
