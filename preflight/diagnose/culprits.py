"""Putting names to a finding."""

from collections.abc import Collection

from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.report.model import Finding
from preflight.words import name_nodes, name_ranks


def who(ranks: Collection[RankEvidence]) -> str:
    """ "ranks 2-3 on node2"."""
    return f"{name_ranks([rank.rank for rank in ranks])} on {name_nodes({rank.node for rank in ranks})}"


def charge(evidence: LayerEvidence, cause: str, summary: str, culprits: Collection[RankEvidence]) -> Finding:
    nodes = list(dict.fromkeys(rank.node for rank in culprits))
    return Finding(evidence.layer, cause, summary, sorted(rank.rank for rank in culprits), nodes)


def spare(evidence: LayerEvidence, nodes: Collection[str]) -> list[str]:
    """`nodes` as a list to exclude, unless that would leave none."""
    return list(nodes) if len(set(nodes)) < len(evidence.nodes) else []
