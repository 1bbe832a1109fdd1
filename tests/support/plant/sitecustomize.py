"""Plants faults in torch from outside, in every Python that has this folder on its path. See `runs.plant`."""

import ctypes
import importlib.abc
import importlib.util
import json
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

FAULTS = json.loads(os.environ.get("PLANTED_FAULTS", "[]"))


def fires(fault):
    env = os.environ
    rank, world_size = int(env.get("RANK", env.get("SLURM_PROCID", -1))), int(env.get("WORLD_SIZE", 0))
    node = env.get("SLURMD_NODENAME") or socket.gethostname()
    names = {"rank": rank, "world_size": world_size, "local_rank": int(env.get("LOCAL_RANK", -1)), "node": node}
    marker = Path(fault["marker"])
    if not eval(fault["when"], {"env": env, "callers": "".join(traceback.format_stack()), **names}) or (
        fault["once"] and marker.exists()
    ):
        return False
    with marker.open("a") as file:
        file.write(f"{time.time()}\n")
    return True


def strike(action):
    if action == "segfault":
        ctypes.string_at(0)
    elif action in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, action))
    elif action == "stall":
        time.sleep(3600)
    elif action == "pause":
        time.sleep(2)
    elif action == "raise":
        raise RuntimeError("a planted exception")
    elif action == "exit":
        os._exit(7)


def wrap_call(real, fault):
    def call(*args, **kwargs):
        if not fires(fault):
            return real(*args, **kwargs)
        strike(fault["do"])
        if fault["do"] == "skip":
            return None
        if fault["do"] == "wrong_input":
            args[0].view(-1)[-1] += 1
        result = real(*args, **kwargs)
        if fault["do"] in ("wrong_element", "nan"):
            args[0].view(-1)[-1] += 1 if fault["do"] == "wrong_element" else float("nan")
        return result

    return call


def wrap_ddp(torch, fault):
    ddp = torch.nn.parallel.DistributedDataParallel
    real = ddp.__init__

    def init(self, module, *args, **kwargs):
        if fires(fault):
            strike(fault["do"])
            first = next(module.parameters())
            if fault["do"] == "extra_parameter":
                module.extra = torch.nn.Parameter(first.detach().clone())
            elif fault["do"] == "other_shape":
                first.data = first.data[:-1].clone()
            elif fault["do"] == "nan":
                first.register_hook(lambda gradient: gradient * float("nan"))
        real(self, module, *args, **kwargs)

    ddp.__init__ = init


def patch(module):
    for fault in FAULTS:
        at = fault["at"]
        if module.__name__ == "torch.distributed.fsdp":
            if at == "fully_shard":
                module.fully_shard = wrap_call(module.fully_shard, fault)
        elif at == "import":
            if fires(fault):
                strike(fault["do"])
                module.__version__ = type(module.__version__)("2.12.1")  # "other_version" alone gets this far
        elif at == "ddp":
            wrap_ddp(module, fault)
        elif at != "fully_shard":
            setattr(module.distributed, at, wrap_call(getattr(module.distributed, at), fault))


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name):
        self.name = name

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), patch(module))
        return spec


# torchrun's agent must stay healthy: the faults are for the job.
if FAULTS and not any("torch.distributed." in word or word.endswith("/torchrun") for word in sys.orig_argv[:3]):
    sys.meta_path[:0] = [AfterImport("torch"), AfterImport("torch.distributed.fsdp")]
