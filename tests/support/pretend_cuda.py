"""Lets a CPU-only torch walk preflight's GPU path: "GPU i" is the device cpu:i, and "NCCL" is gloo with a handmade log.

NVML and the driver are the compiled stand-ins. This shows that our code holds together, and nothing about CUDA.
"""

import ctypes
import importlib.machinery
import itertools
import os
import sys
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace

NCCL_LOG = Path(__file__).parent.parent / "fixtures/nccl/handmade-2.21.5-two-gpus.log"


def real_nccl():
    return os.path.join(sysconfig.get_path("purelib"), "nvidia/nccl/lib/libnccl.so.2")


def pretend_gpus(cuda, patch=setattr):
    """`cuda` is preflight.host.cuda. The devices are those of the stand-in libcuda."""
    import torch

    def count():
        return next(n for n in itertools.count() if f"STANDIN_CUDA_DEVICE{n}" not in os.environ)

    def multiply(a, b):
        """A CPU would need minutes for float16."""
        return matmul(a.float(), b.float()).half() if a.dtype == torch.float16 else matmul(a, b)

    pick, matmul = cuda.pick, torch.Tensor.__matmul__
    properties = SimpleNamespace(name="Pretend GPU", major=9, minor=0, multi_processor_count=132)
    patch(cuda, "visible_count", count)
    patch(cuda, "pick", lambda local_rank: torch.device("cpu", pick(local_rank).index))
    for name in ("init", "set_device", "synchronize"):
        patch(torch.cuda, name, lambda *_: None)
    patch(torch.cuda, "get_device_properties", lambda _: properties)
    patch(torch.cuda, "can_device_access_peer", lambda *_: True)
    patch(torch.Tensor, "__matmul__", multiply)


def pretend_nccl():
    import torch
    import torch.distributed as dist

    init_process_group, mm = dist.init_process_group, torch.mm

    def over_gloo(backend, *arguments, device_id=None, **options):
        assert backend == "nccl"
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(NCCL_LOG.read_text())
        init_process_group("gloo", *arguments, **options)

    dist.init_process_group = over_gloo
    torch.mm = lambda a, b, **out: time.sleep(0.02) if a.dtype == torch.float16 else mm(a, b, **out)


def variables(folder):
    """For a command that is to pretend. It needs the stand-ins' variables too."""
    (folder / "sitecustomize.py").write_text(f"import {__name__}\n{__name__}.in_every_process()\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).resolve().parents[2])])}


def in_every_process():
    """It waits for the imports, so that the supervisor stays free of torch."""
    after_import = {
        "torch": lambda _: ctypes.CDLL(real_nccl()),  # for the network layer to ask
        "preflight.host.cuda": lambda cuda: (pretend_gpus(cuda), pretend_nccl()),
    }

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name not in after_import:
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), after_import[name](module))
            return spec

    sys.meta_path.insert(0, Finder)
