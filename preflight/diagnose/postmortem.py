"""Words what probes/_postmortem.py saw. It is evidence for a failure that was already found, never a verdict."""

from collections.abc import Iterator
from typing import Any

from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.words import name_nodes, name_signal

_MOST_LINES = 8


def evidence_lines(evidence: LayerEvidence) -> list[str]:
    """Nodes with the same story share a line, and trouble comes first."""
    nodes_by_line: dict[str, list[str]] = {}
    for lines_of in (_trouble, _sound_copies, _bus):
        for rank in evidence.ranks:
            for line in lines_of(rank):
                nodes_by_line.setdefault(line, []).append(rank.node)
    lines = [f"on {name_nodes(nodes)}, {line}" for line, nodes in nodes_by_line.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more lines about copies between GPUs"]
    return lines


def _trouble(rank: RankEvidence) -> Iterator[str]:
    copies = _copies(rank)
    if bad := [copy for copy in copies if copy["wrong_share"]]:
        yield (
            f"{len(bad)} of {len(copies)} plain copies between GPUs, without NCCL, delivered wrong data, "
            f"first from {bad[0]['from']} to {bad[0]['to']}"
        )
    step = f'a test without NCCL, at "{rank.step}",' if rank.step else "a test without NCCL"
    if rank.state == "running":
        yield f"{step} hung"
    elif rank.state == "died":
        code = rank.exit_code
        how = "" if code is None else f" of {name_signal(-code)}" if code < 0 else f" with exit code {code}"
        yield f"{step} died{how}"
    elif rank.state == "raised":
        yield f"{step} failed: {rank.error}"
    elif rank.state != "done":
        yield "copies between GPUs could not be tested"


def _sound_copies(rank: RankEvidence) -> Iterator[str]:
    copies = _copies(rank)
    if rank.state != "done" or any(copy["wrong_share"] for copy in copies):
        return
    if not copies:
        yield "a process has only one GPU, so copies between GPUs were not tested"
        return
    direct = sum(copy["direct"] for copy in copies)
    yield f"all {len(copies)} plain copies between GPUs, without NCCL, were correct ({direct} of them peer-to-peer)"


def _bus(rank: RankEvidence) -> Iterator[str]:
    iommu, acs = rank.records.get("iommu", {}), rank.records.get("acs", {})
    if len(iommu) < 2:  # they bear only on traffic between GPUs
        return
    modes = set(iommu.values())
    if "translated" in modes:
        first = "the IOMMU translates the GPUs' addresses, which can break peer-to-peer on bare metal (see iommu=pt)"
    elif "unknown" in modes:
        first = "the IOMMU's mode is unknown"
    else:
        first = "the IOMMU is " + ("off" if modes == {"off"} else "in passthrough mode")
    if redirecting := sorted(bridge for bridge, on in acs.items() if on):
        second = f"ACS redirects at {len(redirecting)} of {len(acs)} bridges above them, first {redirecting[0]}"
    elif acs and None not in acs.values():
        second = "ACS is off"
    else:
        second = "ACS is unknown (reading it takes root)"
    yield f"{first}; {second}"


def _copies(rank: RankEvidence) -> list[dict[str, Any]]:
    return list(rank.records.get("copies", []))
