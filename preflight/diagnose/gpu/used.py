"""The GPUs that a job's ranks were bound to, and findings about them."""

from dataclasses import dataclass, field
from typing import Any

from preflight.diagnose.culprits import identify_gpu
from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.diagnose.gpu.naming import name_gpu
from preflight.report.model import Finding
from preflight.words import first_lines, name_nodes


@dataclass(eq=False)
class UsedGpu:
    node: str
    facts: dict[str, Any]  # see host/cuda.py: describe
    ranks: list[RankEvidence] = field(default_factory=list)  # more than one where they share it

    @property
    def model(self) -> str:
        return str(self.facts.get("model") or "")

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """Each time that it was timed and watched under load."""
        return list(self.ranks[0].records.get("rounds", []))

    def __str__(self) -> str:
        return f"{name_gpu(self.facts)} on {self.node}"


def used_gpus(evidence: LayerEvidence) -> list[UsedGpu]:
    found: dict[tuple[str, object], UsedGpu] = {}
    for rank, facts in evidence.recorded("gpu"):
        key = rank.node, facts.get("instance") or rank.rank
        found.setdefault(key, UsedGpu(rank.node, facts)).ranks.append(rank)
    return list(found.values())


def inventories(evidence: LayerEvidence) -> dict[str, list[dict[str, Any]]]:
    """Each node's GPUs. With a cgroup for each task its first rank sees only one, so the other ranks' are added."""
    found = {node: list(evidence.environments.get(node, {}).get("gpus") or []) for node in evidence.nodes}
    for gpu in used_gpus(evidence):
        if gpu.facts.get("pci") and all(gpu.facts["pci"] != known.get("pci") for known in found[gpu.node]):
            found[gpu.node].append(gpu.facts)
    return found


def finding_about(cause: str, troubles: dict[UsedGpu, str], of_several: str) -> Finding:
    """One finding for all the GPUs. `troubles` continues each one's name, and `of_several` continues "3 GPUs"."""
    lines = [f"{gpu} {trouble}" for gpu, trouble in troubles.items()]
    nodes = list(dict.fromkeys(gpu.node for gpu in troubles))
    return Finding(
        "device",
        cause,
        lines[0] if len(lines) == 1 else f"{len(lines)} GPUs on {name_nodes(nodes)} {of_several}",
        ranks=sorted(rank.rank for gpu in troubles for rank in gpu.ranks),
        nodes=nodes,
        evidence=first_lines(lines) if len(lines) > 1 else [],
        gpus=[identify_gpu(gpu.node, gpu.facts) for gpu in troubles],
    )
