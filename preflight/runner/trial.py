"""A trial is some layers, on a group of ranks, with some settings. It has fresh workers and its own store prefix."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from preflight.diagnose.evidence import Judgement, LayerEvidence
from preflight.diagnose.policy import Policy
from preflight.hostlist import fold, fold_numbers
from preflight.report.model import Finding, LayerResult, Shape, TrialRecord
from preflight.runner.layers import Layer


@dataclass(frozen=True)
class Rank:
    number: int
    node: str
    local_rank: int
    supervisor: str


def shape_of(ranks: Iterable[Rank]) -> Shape:
    sizes = Counter(rank.node for rank in ranks)
    return Shape(len(sizes), max(sizes.values()))


@dataclass(frozen=True)
class Trial:
    layers: Sequence[Layer]
    ranks: Sequence[Rank]
    timeout: float
    env: Mapping[str, str | None] = field(default_factory=dict)  # None unsets
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the probes' `ctx.parameters`
    policy: Policy = field(default_factory=Policy)

    def record(self, purpose: str) -> TrialRecord:
        """Its line in the report, with no result yet."""
        nodes, ranks = fold(rank.node for rank in self.ranks), fold_numbers(rank.number for rank in self.ranks)
        layers = list(dict.fromkeys(layer.name for layer in self.layers))
        return TrialRecord(purpose, "unknown", nodes, ranks, shape_of(self.ranks), layers, 0, dict(self.env))


@dataclass
class LayerOutcome:
    result: LayerResult
    judgement: Judgement
    evidence: LayerEvidence


@dataclass
class Outcome:
    """A trial stops at its first failing layer, which is then the last."""

    layers: list[LayerOutcome]

    @property
    def failures(self) -> list[Finding]:
        return self.layers[-1].judgement.failures
