"""The few calls that only a real GPU can answer. They initialise CUDA, so a process that will fork avoids them."""

import contextlib
import ctypes
import os
import socket
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from preflight.diagnose.gpu import cuda_errors
from preflight.diagnose.gpu.naming import name_gpu
from preflight.errors import Fault
from preflight.host import gpus, nvml, pci, sysfs
from preflight.words import count


def visible_count() -> int:
    """0 if CUDA is broken."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torch.cuda.device_count() may ask NVML instead, which also counts GPUs that CUDA cannot use.
        return int(torch._C._cuda_getDeviceCount()) if torch.backends.cuda.is_built() else 0


def pick(local_rank: int) -> torch.device:
    """This rank's GPU, which is left untouched."""
    with errors_explained():
        torch.cuda.init()
    visible = visible_count()
    index = gpus.index_for(local_rank, visible, os.environ)
    if index is None:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        because = "" if listed is None else f" (CUDA_VISIBLE_DEVICES={listed})"
        raise Fault("invalid_device", f"the node has more ranks than GPUs: CUDA sees {count(visible, 'GPU')}{because}")
    return torch.device("cuda", index)


def bind(local_rank: int) -> torch.device:
    """Makes this rank's GPU the current one."""
    device = pick(local_rank)
    with errors_explained(device):
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # needs a context, so a busy or full GPU refuses here
    return device


def describe(device: torch.device) -> dict[str, Any]:
    """NVML's account of a CUDA device, with what CUDA adds."""
    instance, address = identify(device)
    properties = torch.cuda.get_device_properties(device)
    facts = {"uuid": instance, "pci": address, "model": properties.name}
    facts |= {name: value for name, value in nvml.describe(instance, address).items() if value is not None}
    return facts | {
        "processes": [process for process in facts.get("processes", []) if process["pid"] != os.getpid()],
        "instance": instance,  # differs from the UUID under MIG
        "architecture": f"sm_{properties.major}{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
    }


def identify(device: torch.device) -> tuple[str | None, str | None]:
    """The UUID and PCI address. They come from the driver, since older versions of torch tell neither."""
    handle, raw_uuid, bus_id = ctypes.c_int(), ctypes.create_string_buffer(16), ctypes.create_string_buffer(32)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        if (
            driver.cuDeviceGet(ctypes.byref(handle), device.index)
            or driver.cuDeviceGetUuid_v2(raw_uuid, handle)
            or driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), handle)
        ):
            return None, None
        domain, bus, slot = (int(part, 16) for part in bus_id.value.partition(b".")[0].split(b":"))
    except (OSError, AttributeError, ValueError):  # not NVIDIA's driver
        return None, None
    return f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}", pci.address(domain, bus, slot)


def nccl_host() -> str:
    """What NCCL tells machines apart by."""
    boot = sysfs.text(sysfs.ROOT / "proc/sys/kernel/random/boot_id")
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot}"


@contextlib.contextmanager
def errors_explained(device: torch.device | None = None) -> Iterator[None]:
    """Turns an error from CUDA into a Fault with its cause, and names the GPU in a Fault that does not."""
    try:
        yield
    except Fault as fault:
        raise Fault(fault.cause, f"{name_gpu(describe(device) if device else {})}: {fault}") from fault
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        raise Fault(*cuda_errors.explain(str(error), _circumstances(device))) from error


def _circumstances(device: torch.device | None) -> cuda_errors.Circumstances:
    hidden = gpus.hidden(os.environ)
    return cuda_errors.Circumstances(
        torch=str(torch.__version__),
        cuda=torch.version.cuda or torch.version.hip,
        driver=nvml.driver(),
        gpus=nvml.survey(),
        own=describe(device) if device else {},
        architectures=" ".join(torch.cuda.get_arch_list()) if device else "",
        expected=gpus.expected(os.environ),
        hidden_by=f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r}" if hidden else None,
    )
