"""Telling who stands out, and putting names to a finding."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.report.model import Finding, Gpu
from preflight.words import first_lines, name_nodes, name_ranks

_Number = TypeVar("_Number", int, float)


def who(ranks: Collection[RankEvidence]) -> str:
    """ "ranks 2-3 on node2"."""
    return f"{name_ranks([rank.rank for rank in ranks])} on {name_nodes({rank.node for rank in ranks})}"


def charge(evidence: LayerEvidence, cause: str, summary: str, culprits: Collection[RankEvidence]) -> Finding:
    nodes = list(dict.fromkeys(rank.node for rank in culprits))
    finding = Finding(evidence.layer, cause, summary, sorted(rank.rank for rank in culprits), nodes)
    finding.gpus = list(dict.fromkeys(evidence.gpus[rank] for rank in finding.ranks if rank in evidence.gpus))
    return finding


def identify_gpu(node: str, facts: dict[str, Any]) -> Gpu:
    return Gpu(node, *map(facts.get, ("uuid", "pci", "serial", "model")))


def spare(evidence: LayerEvidence, nodes: Collection[str]) -> list[str]:
    """`nodes` as a list to exclude, unless that would leave none."""
    return list(nodes) if len(set(nodes)) < len(evidence.nodes) else []


def finding_on_nodes(layer: str, cause: str, troubles: list[tuple[str, str]], of_several: str) -> Iterator[Finding]:
    """One finding, if there are any (node, trouble) pairs. Nodes with the same trouble share a line."""
    nodes_by_trouble: dict[str, list[str]] = defaultdict(list)
    for node, trouble in troubles:
        nodes_by_trouble[trouble].append(node)
    lines = [f"on {name_nodes(nodes)}, {trouble}" for trouble, nodes in nodes_by_trouble.items()]
    nodes = list(dict.fromkeys(node for node, _ in troubles))
    if len(lines) == 1:
        yield Finding(layer, cause, lines[0], nodes=nodes)
    elif lines:
        yield Finding(layer, cause, f"on {name_nodes(nodes)}, {of_several}", nodes=nodes, evidence=first_lines(lines))


def usual(values: Iterable[_Number]) -> _Number:
    """The commonest value, and of those the largest, since faults take things away."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)
