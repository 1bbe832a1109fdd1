"""How messages name a GPU, and whoever is using it."""

from collections.abc import Mapping
from typing import Any

from preflight.words import size


def name_gpu(gpu: Mapping[str, Any]) -> str:
    """Never by index, which differs from one tool and one rank to the next."""
    if gpu.get("pci"):
        return f"GPU {gpu['pci']}"
    return str(gpu.get("uuid") or "a GPU")


def holders(gpu: Mapping[str, Any]) -> str:
    """ "process 4242 (python, user ada) holds 70 GiB", or what is known of that."""
    if processes := gpu.get("processes"):
        return ", ".join(_holder(process) for process in processes)
    used, total = gpu.get("memory_used_bytes"), gpu.get("memory_bytes")
    if used and total and used > total / 2:
        return f"{size(used)} of its {size(total)} are held by processes that cannot be seen from here"
    return ""


def _holder(process: Mapping[str, Any]) -> str:
    owner = f" ({process['name']}, user {process['user']})" if "name" in process else ""
    return f"process {process['pid']}{owner} holds {size(process['memory_bytes']) if process['memory_bytes'] else 'it'}"
