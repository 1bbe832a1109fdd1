"""Which collectives a worker has entered, by torch's own count and its flight recorder."""

import contextlib
import os
import pickle
from typing import Any

import torch
import torch.distributed as dist

from preflight.host.software import torch_release

_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE"
_OLD_BUFFER_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"


def start_recording(backend: str) -> None:
    """Older torch keeps the recorder off. It only observes."""
    if backend == "nccl" and not any(name in os.environ for name in (_BUFFER_SIZE, _OLD_BUFFER_SIZE)):
        os.environ[_BUFFER_SIZE if torch_release() >= (2, 8) else _OLD_BUFFER_SIZE] = "2000"


def observe(backend: str) -> dict[str, Any]:
    """`entered`: how many, in the default group. `pending`: the oldest unfinished one, null if there is none.

    A key is missing where this torch cannot tell. Both come from private calls, which any release may drop.
    """
    seen: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        seen["entered"] = dist.group.WORLD._get_sequence_number_for_group()
    with contextlib.suppress(Exception):
        c10d = torch._C._distributed_c10d
        dump = c10d._dump_nccl_trace if backend == "nccl" else c10d._dump_fr_trace
        if entries := pickle.loads(dump(includeStackTraces=False)).get("entries"):  # made in this very process
            seen["pending"] = next((_describe(entry) for entry in entries if _unfinished(entry)), None)
    return seen


def _unfinished(entry: dict[str, Any]) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": entry["profiling_name"].partition(":")[2],
        "number": entry.get("collective_seq_id"),
        "default_group": entry["process_group"][1] == "default_pg",
        "sizes": entry["input_sizes"][:4],
    }
