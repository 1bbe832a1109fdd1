"""Putting names to a finding."""

from collections.abc import Collection
from typing import Any

from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.report.model import Finding, Gpu
from preflight.words import name_nodes, name_ranks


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
