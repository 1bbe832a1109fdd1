"""Nodes' environments as labelled lines of text, without what differs between any two machines."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from preflight.diagnose.environment import comparable_settings
from preflight.report.model import Node
from preflight.words import size

UNSET = "(unset)"

_TEXTS = {"torch": "torch", "nccl": "NCCL", "cuda": "CUDA", "driver": "Driver", "python": "Python", "kernel": "Kernel"}
_LIMITS = {"open_files": "Open files limit", "locked_memory": "Locked memory limit", "stack": "Stack limit"}

Values = dict[str, list[str]]  # the nodes that have each value, the commonest value first


def gather(nodes: Iterable[Node]) -> dict[str, Values]:
    """Each fact's values. A node that did not record a fact has no part in it."""
    facts: dict[str, Values] = defaultdict(lambda: defaultdict(list))
    for node in sorted(nodes, key=lambda node: -len(node.environment)):
        for label, value in describe(node.environment).items():
            facts[label][value].append(node.name)
    return _commonest_first(facts)


def gather_settings(nodes: Iterable[Node]) -> dict[str, Values]:
    recorded = {node.name: settings(node) for node in nodes if isinstance(node.environment.get("settings"), dict)}
    facts: dict[str, Values] = defaultdict(lambda: defaultdict(list))
    for setting in sorted({setting for found in recorded.values() for setting in found}):
        for name, found in recorded.items():
            facts[setting][found.get(setting, UNSET)].append(name)
    return _commonest_first(facts)


def settings(node: Node) -> dict[str, str]:
    found = node.environment.get("settings")
    return {name: text(value) for name, value in found.items() if value is not None} if isinstance(found, dict) else {}


def is_local(setting: str) -> bool:
    """Whether healthy nodes may differ in it, as in an interface's name."""
    return not comparable_settings({setting: ""})


def belongs_to_one_run(setting: str) -> bool:
    """The scheduler's choice of GPUs, or a file to write."""
    return setting.endswith(("_VISIBLE_DEVICES", "_FILE"))


def describe(environment: dict[str, Any]) -> dict[str, str]:
    facts = {label: text(environment[key]) for key, label in _TEXTS.items() if environment.get(key) is not None}
    if isinstance(environment.get("gpus"), list):
        facts["GPUs"] = _tally(text(gpu.get("model") or "GPU") for gpu in records(environment, "gpus"))
    if isinstance(environment.get("rdma"), list):
        facts["RDMA ports"] = _tally(map(_port, records(environment, "rdma")))
    for interface in records(environment, "interfaces"):
        if interface.get("name") == environment.get("interface"):
            facts["Interface"] = text(interface.get("name"))
            facts["Interface MTU"] = text(interface.get("mtu") or "")
            facts["Interface speed"] = f"{text(speed)} Mb/s" if (speed := interface.get("speed_mbps")) else ""
    facts["CPU"] = text(environment.get("cpu") or "")
    facts["CPUs"] = text(environment.get("cpus") or "")
    facts["Memory"] = _about(environment.get("memory_bytes"))
    facts["/dev/shm"] = _about(environment.get("shm_bytes"))
    limits = environment.get("limits")
    for key, label in _LIMITS.items():
        if isinstance(limits, dict) and key in limits:
            limit = limits[key]
            facts[label] = "unlimited" if limit is None else text(limit) if key == "open_files" else _about(limit)
    facts["Executable"] = text(environment.get("executable") or "")
    return {label: value for label, value in facts.items() if value}


def records(environment: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """An environment is not checked when it is read, so expect anything in it."""
    found = environment.get(key)
    return [record for record in found if isinstance(record, dict)] if isinstance(found, list) else []


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _about(number: Any) -> str:
    """Rounded, because like machines differ by a few pages."""
    if not isinstance(number, int | float) or not 0 <= number < 2**70:
        return ""
    amount, unit = size(number).split()
    return f"{float(amount):.0f} {unit}" if float(amount) >= 10 else f"{amount} {unit}"


def _port(port: dict[str, Any]) -> str:
    rate = f"{text(port['rate_gbps']).removesuffix('.0')} Gb/s" if port.get("rate_gbps") else None
    return " ".join(text(part) for part in (port.get("link_layer"), rate, port.get("state")) if part) or "port"


def _tally(kinds: Iterable[str]) -> str:
    return ", ".join(f"{number} x {kind}" for kind, number in sorted(Counter(kinds).items())) or "none"


def _commonest_first(facts: dict[str, Values]) -> dict[str, Values]:
    return {label: dict(sorted(values.items(), key=lambda item: -len(item[1]))) for label, values in facts.items()}
