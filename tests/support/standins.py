"""Machines with GPUs, as the stand-in libnvidia-ml and libcuda present them. Every value here is handmade."""

import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

GIB = 2**30
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH, UNKNOWN = (
    f"!{code}" for code in (4, 9, 15, 16, 18, 999)
)


def build(folder: Path) -> Path:
    """Compiles both libraries into `folder`, which is then fit for LD_LIBRARY_PATH."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    for source, library in (("standin_nvml.c", "libnvidia-ml.so.1"), ("standin_cuda.c", "libcuda.so.1")):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic"]
        subprocess.run(["gcc", *flags, "-o", folder / library, Path(__file__).with_name(source)], check=True)
    return folder


def variables(folder: Path, *arguments, **options) -> dict[str, str | None]:
    """For a command that is to load the stand-ins. The arguments are those of `install`."""
    shown = install(folder / "nvml", *arguments, **options)
    return {"LD_LIBRARY_PATH": str(build(folder)), "CUDA_VISIBLE_DEVICES": None, **shown}


def server(count=8, node=0):
    """Healthy, though it has a past: corrected errors, an old uncorrected one, and a row remapped for it."""
    return [
        {
            **_identity(node, index),
            "Name": "NVIDIA H100 80GB HBM3",
            "Serial": f"165000000{node}{index}",
            "MemoryInfo": f"{80 * GIB} {GIB // 2}",
            "MigMode": 0,
            "EccCorrected": 12,
            "EccUncorrected": 0,
            "EccUncorrectedEver": 1,
            "RemappedRows": "0 1 0 0",
            "Field230": 0,
            "Field90": 26562,
            "NvLinks": "1" * 18,
            "FabricInfo": "3 0",
            "CurrentClocksEventReasons": 0x4,  # at its power cap
            "MaxPcieLinkGeneration": 5,
            "CurrPcieLinkGeneration": 5,
            "CurrPcieLinkWidth": 16,
        }
        for index in range(count)
    ]


def desktop():
    """Two cards that share 16 lanes, with idle clocks. The first drives a display. Little else is supported."""
    return [
        {
            **_identity(0, index),
            "Name": "NVIDIA GeForce RTX 4090",
            "MemoryInfo": f"{24 * GIB} {used}",
            "Processes": processes,
            "FabricInfo": "0 0",
            "CurrentClocksThrottleReasons": 0x1,
            "MaxPcieLinkGeneration": 4,
            "CurrPcieLinkGeneration": 1,
            "CurrPcieLinkWidth": 8,
        }
        for index, (used, processes) in enumerate([(3 * GIB, f"4000000 {GIB // 3}"), (GIB // 4, "")])
    ]


def _identity(node, index):
    return {
        "Handle": "",
        "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node}.{index}')}",
        "PciInfo": f"0000:{0x1A + 0x10 * index:02X}:00.0",
        "ComputeMode": 0,
        "Processes": "",
        "Temperature": 41,
        "MaxPcieLinkWidth": 16,
        "PcieReplayCounter": 0,
    }


def install(folder: Path, gpus, visible=None, init="", driver="580.95.05") -> dict[str, str]:
    """The variables that make the stand-ins show these GPUs. `visible` are those that CUDA sees, in its order."""
    answers = {"Init": init, "DriverVersion": driver, "Count": len(gpus)}
    answers |= {f"{index}/{name}": value for index, gpu in enumerate(gpus) for name, value in gpu.items()}
    for name, value in answers.items():
        if value is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(str(value))
    devices = {
        f"STANDIN_CUDA_DEVICE{ordinal}": f"{uuid.UUID(gpu['UUID'][4:]).hex}{gpu['PciInfo']}"
        for ordinal, gpu in enumerate(gpus if visible is None else visible)
    }
    return {"STANDIN_NVML": str(folder), **devices}
