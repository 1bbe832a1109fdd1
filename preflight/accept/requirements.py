"""Holds a report to a profile. Comparing nodes cannot find what all of them lack."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from preflight.diagnose import pairing
from preflight.diagnose.pairing import Group
from preflight.report.facts import records
from preflight.report.model import Finding, Report, Requirement
from preflight.words import first_lines, name_nodes

Profile = Mapping[str, Any]  # by dotted key; rates in Gb/s and bandwidths in GB/s
Environment = dict[str, Any]
Judged = tuple[Requirement, Finding | None]

LAYER = "profile"
SCOPES = ("within_node", "pair", "rail", "job")
_NOT_MEASURED = "not measured"


def working_gpus(node: Environment) -> list[dict[str, Any]]:
    return [gpu for gpu in records(node, "gpus") if not gpu.get("error")]


def port_rates(node: Environment) -> list[float]:
    """Of the active RDMA ports; 0 where it is unknown."""
    return [port.get("rate_gbps") or 0 for port in records(node, "rdma") if port.get("state") == "ACTIVE"]


def speeds(report: Report, scope: str) -> dict[tuple[Group, int | None], float]:
    """The best all-reduce bus bandwidth of each group and rail, at its largest message."""
    best: dict[tuple[Group, int | None], tuple[int, float]] = {}
    for row in report.bandwidth:
        if (row.scope, row.collective) == (scope, "all_reduce") and (row.nodes or scope == "job"):
            key = tuple(row.nodes), row.rail
            best[key] = max(best.get(key, (0, 0)), (row.bytes, row.busbw_gbps))
    return {key: gbps for key, (_, gbps) in best.items()}


def judge(profile: Profile, report: Report) -> Iterator[Judged]:
    """A finding's `nodes` fall short, unless it has `links`. Whom to exclude is left to the caller."""
    for key, wanted in profile.items():
        if key == "nodes":
            yield _plain(key, f"at least {wanted}", str(len(report.nodes)), len(report.nodes) >= wanted)
        elif key.startswith("bandwidth."):
            yield _floor(key, wanted, speeds(report, key.partition(".")[2]))
        else:
            yield _of_each_node(key, profile, report)


def _gpu_count(node: Environment, profile: Profile) -> tuple[str, bool]:
    found = len(working_gpus(node))
    return str(found), found >= profile["gpu.count"]


def _gpu_model(node: Environment, profile: Profile) -> tuple[str, bool]:
    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", name.lower()))

    models = sorted({gpu.get("model") or "unknown" for gpu in working_gpus(node)})
    fit = all(words(profile["gpu.model"]) <= words(model) for model in models)
    return " and ".join(models) or "no GPU", bool(models) and fit


def _gpu_driver(node: Environment, profile: Profile) -> tuple[str, bool]:
    found = node.get("driver")
    return found or "no driver", f"{found}.".startswith(f"{profile['gpu.driver']}.")


def _rdma_ports(node: Environment, profile: Profile) -> tuple[str, bool]:
    return f"{len(port_rates(node))} active", len(port_rates(node)) >= profile["rdma.ports"]


def _rdma_rate(node: Environment, profile: Profile) -> tuple[str, bool]:
    """The ordered number of ports must reach the rate, or without a number all that are active."""
    rates = sorted(port_rates(node), reverse=True)[: profile.get("rdma.ports")]
    found = " and ".join(f"{number} x {rate:g} Gb/s" for rate, number in Counter(rates).items())
    return found or "no active port", min(rates, default=0) >= profile["rdma.rate"]


# The fact of a node's environment that it needs, how to say what is expected, and the check.
_OF_A_NODE: dict[str, tuple[str, str, Callable[[Environment, Profile], tuple[str, bool]]]] = {
    "gpu.count": ("gpus", "at least {}", _gpu_count),
    "gpu.model": ("gpus", "{}", _gpu_model),
    "gpu.driver": ("driver", "{}", _gpu_driver),
    "rdma.ports": ("rdma", "at least {}", _rdma_ports),
    "rdma.rate": ("rdma", "at least {:g} Gb/s", _rdma_rate),
}


def _of_each_node(key: str, profile: Profile, report: Report) -> Judged:
    fact, wording, check = _OF_A_NODE[key]
    alike = defaultdict(list)
    for node in report.nodes:
        result = check(node.environment, profile) if fact in node.environment else (_NOT_MEASURED, False)
        alike[result].append(node.name)
    short = {found: nodes for (found, met), nodes in alike.items() if not met}
    shown = short or {found: nodes for (found, _), nodes in alike.items()}
    lines = [f"{found} on {name_nodes(nodes)}" for found, nodes in shown.items()]
    requirement, finding = _plain(key, wording.format(profile[key]), _brief(lines), bool(alike) and not short)
    if finding:
        finding.nodes = [node for nodes in short.values() for node in nodes]
        finding.evidence = first_lines(lines) if lines[2:] else []
    return requirement, finding


def _floor(key: str, floor: float, measured: dict[tuple[Group, int | None], float]) -> Judged:
    expected = f"at least {floor:g} GB/s"
    if not measured:
        return _plain(key, expected, _NOT_MEASURED, met=False)
    ranked = sorted(measured, key=measured.__getitem__)
    under = [place for place in ranked if measured[place] < floor]
    lines = [f"{measured[place]:.3g} GB/s{_where(*place)}" for place in under or ranked[:1]]
    requirement, finding = _plain(key, expected, "at worst " * (len(measured) > 1) + lines[0], met=not under)
    if finding:
        # A node is short if it reaches the floor with nobody on some rail. Any other pair under it is a link.
        able = {(node, rail) for (group, rail), gbps in measured.items() if gbps >= floor for node in group}
        short = {node for group, rail in under for node in group if (node, rail) not in able}
        links = list(dict.fromkeys(group for group, _ in under if group and short.isdisjoint(group)))
        finding.nodes = pairing.ends([list(short), *links])
        if links:
            links = list(dict.fromkeys(group for group, _ in under))
            finding.links = [pairing.ends([link]) for link in links]
        finding.evidence = first_lines(lines) if lines[1:] else []
    return requirement, finding


def _where(group: Group, rail: int | None) -> str:
    return f" on {' and '.join(pairing.ends([group]))}" * bool(group) + f" (rail {rail})" * (rail is not None)


def _brief(lines: list[str]) -> str:
    return "; ".join(lines[:2]) + "; ..." * bool(lines[2:])


def _plain(key: str, expected: str, found: str, met: bool) -> Judged:
    finding = Finding(LAYER, "profile_mismatch", f"{key} must be {expected}, and is {found}")
    return Requirement(key, expected, found, met), None if met else finding
