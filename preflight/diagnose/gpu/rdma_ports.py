"""Doubts about RDMA ports, before any traffic. NCCL passes over a port that is down, so none of them fails a run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from preflight.diagnose.culprits import finding_on_nodes, usual
from preflight.diagnose.evidence import LayerEvidence
from preflight.report.model import Finding
from preflight.words import size

Port = dict[str, Any]  # see host/rdma.py

# Distributions allow 64 KiB or 8 MiB, or an eighth of the memory. NCCL registers tens of MiB for each connection.
_ENOUGH_LOCKED_MEMORY = 2**30


def name_port(port: Port) -> str:
    return f"{port['device']}:{port['port']}"


def active(environment: dict[str, Any]) -> list[Port]:
    return [port for port in environment.get("rdma") or [] if port.get("state") == "ACTIVE"]


def is_turned_off(environment: dict[str, Any]) -> str | None:
    """The setting with which the user has chosen to do without NCCL's RDMA."""
    settings = environment.get("settings") or {}
    if settings.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET=Socket"
    disabled = settings.get("NCCL_IB_DISABLE", "").strip()
    return f"NCCL_IB_DISABLE={disabled}" if disabled.isdecimal() and disabled.strip("0") else None


def warnings(evidence: LayerEvidence) -> Iterator[Finding]:
    environments = {node: evidence.environments.get(node, {}) for node in evidence.nodes}
    environments = {node: one for node, one in environments.items() if one.get("rdma") and not is_turned_off(one)}
    if len(evidence.nodes) < 2:
        return
    down, slow = _unlike_peers(environments)
    unmanaged = [(node, trouble) for node, one in environments.items() if (trouble := _no_subnet_manager(one))]
    cramped = [(node, trouble) for node, one in environments.items() if (trouble := _cannot_lock_enough(one))]
    yield from finding_on_nodes("device", "ib_fault", down or unmanaged, "RDMA ports are not active")
    yield from finding_on_nodes("device", "slow_link", slow, "RDMA ports run at a lower rate than on other nodes")
    yield from finding_on_nodes("device", "memlock_limit", cramped, "the limit on locked memory is low for RDMA")


def _unlike_peers(environments: dict[str, dict[str, Any]]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Only nodes with the same adapters are compared, and the same port on each."""
    twins: dict[object, dict[str, Port]] = defaultdict(dict)
    for node, environment in environments.items():
        build = tuple(map(name_port, environment["rdma"]))
        for port in environment["rdma"]:
            twins[build, name_port(port)][node] = port
    down, slow = [], []
    for ports in twins.values():
        working = [port for port in ports.values() if port["state"] == "ACTIVE"]
        rate = usual(port["rate_gbps"] for port in working if port["rate_gbps"])
        for node, port in ports.items():
            name = f"RDMA port {name_port(port)}"
            if port["state"] not in ("ACTIVE", None) and 2 * len(working) >= len(ports):
                down.append((node, f"{name} is {port['state']}, and ACTIVE on {len(working)} of {len(ports)} nodes"))
            elif port["state"] == "ACTIVE" and 0 < (port["rate_gbps"] or 0) < rate:
                slow.append((node, f"{name} runs at {port['rate_gbps']:g} Gb/s, and at {rate:g} Gb/s on other nodes"))
    return down, slow


def _no_subnet_manager(environment: dict[str, Any]) -> str | None:
    waiting = any(port["state"] == "INIT" and port["physical_state"] == "LinkUp" for port in environment["rdma"])
    if waiting and not active(environment):
        return "InfiniBand has a link but no active port (state INIT), as when no subnet manager runs"
    return None


def _cannot_lock_enough(environment: dict[str, Any]) -> str | None:
    limit = (environment.get("limits") or {}).get("locked_memory")
    if limit is None or limit >= _ENOUGH_LOCKED_MEMORY or environment.get("may_lock_any_amount"):
        return None
    if not any(port.get("accessible") for port in active(environment)):
        return None
    return f"locked memory is limited to {size(limit)}, which RDMA may soon exhaust"
