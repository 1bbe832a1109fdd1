"""What a long spell under load did to each node. It is run in slices, and each rank records one "soak" a slice."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low
from typing import Any

from preflight.diagnose.culprits import finding_on_nodes
from preflight.diagnose.evidence import Judgement, LayerEvidence
from preflight.report.model import Finding, SoakResult
from preflight.words import count, duration, first_lines, name_nodes

LAYER = "soak"
FEWEST_SLICES = 4
# Sound GPUs lose a little of their clock as they warm up. A CPU core loses more whenever its twin is at work.
_SLOWDOWN = {"nccl": 1.5, "gloo": 2.5}

Slice = dict[str, Any]  # see probes/_soak.py


class Soak:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._slices: dict[str, dict[int, list[Slice]]] = defaultdict(lambda: defaultdict(list))  # by node and rank

    def add(self, evidence: LayerEvidence) -> None:
        for rank, record in evidence.recorded("soak"):
            self._slices[rank.node][rank.rank].append(record)

    def results(self) -> list[SoakResult]:
        return [self._result(node, list(ranks.values())) for node, ranks in self._slices.items()]

    def judge(self) -> Judgement:
        results = self.results()
        judgement = Judgement(failures=[*self._wrong_results(), *_rising(results, "uncorrected_ecc", "gpu_hardware")])
        judgement.warnings += _rising(results, "rdma ", "ib_fault")
        slowdowns = {result.node: result.slowdown for result in results if result.slowdown}
        typical, limit = median_low(slowdowns.values() or [1]), _SLOWDOWN[self._backend]
        if slow := {node: factor for node, factor in slowdowns.items() if factor > limit * max(typical, 1)}:
            summary = (
                f"{name_nodes(slow)} came to take {max(slow.values()):.2g} times as long for a matmul as at first, "
                f"against {typical:.2g} times on a typical node"
            )
            judgement.failures.append(Finding(LAYER, "slow_device", summary, nodes=list(slow), exclude=list(slow)))
        if typical > limit:
            summary = f"most nodes came to take {typical:.2g} times as long for a matmul as at first"
            judgement.warnings.append(Finding(LAYER, "slow_device", summary, advice=["Check the cooling and power."]))
        if longest := max((each for ranks in self._slices.values() for each in ranks.values()), key=len, default=None):
            first, last = (duration(each["collectives_seconds"]) for each in (longest[0], longest[-1]))
            judgement.notes.append(f"In the soak, a round of collectives took {first} at first and {last} at the end.")
        return judgement

    def _result(self, node: str, ranks: list[list[Slice]]) -> SoakResult:
        # The better of the last two slices, so that a slowdown was seen twice. The node's worst rank counts.
        slowdowns = [
            min(each["matmul_seconds"] for each in slices[-2:]) / slices[0]["matmul_seconds"]
            for slices in ranks
            if len(slices) > 2
        ]
        return SoakResult(
            node,
            round(sum(each["seconds"] for each in ranks[0]), 1),
            sum(each["rounds"] for each in ranks[0]),
            sum(sum(each["wrong"].values()) for slices in ranks for each in slices),
            round(max(slowdowns), 3) if slowdowns else None,
            {name: value for slices in ranks for name, value in slices[0]["before"].items()},
            {name: value for slices in ranks for name, value in slices[-1]["after"].items()},
        )

    def _wrong_results(self) -> Iterator[Finding]:
        """A matmul is one rank's own work. A collective spreads bad data, so there only a minority is to blame."""
        for kind in ("matmul", "collective"):
            wrong = {
                (node, rank): faulty
                for node, ranks in self._slices.items()
                for rank, slices in ranks.items()
                if (faulty := [each for each in slices if each["wrong"].get(kind)])
            }
            if not wrong:
                continue
            nodes = list(dict.fromkeys(node for node, _ in wrong))
            total = sum(each["wrong"][kind] for slices in wrong.values() for each in slices)
            lines = [f"rank {rank} on {node}: {each[0]['example'][kind]}" for (node, rank), each in wrong.items()]
            summary = f"{count(total, f'wrong {kind} result')} on {name_nodes(nodes)} under load"
            finding = Finding(LAYER, "wrong_result", summary, evidence=first_lines(lines))
            if kind == "matmul" or 2 * len(nodes) <= len(self._slices):
                finding.ranks, finding.nodes, finding.exclude = sorted(rank for _, rank in wrong), nodes, nodes
            else:
                finding.evidence.append(
                    "Most nodes hold wrong values, so the values do not tell where they went wrong."
                )
            yield finding


def _rising(results: list[SoakResult], counter: str, cause: str) -> Iterator[Finding]:
    troubles = [
        (result.node, f"{name} rose by {value - result.before[name]:g} under load")
        for result in results
        for name, value in result.after.items()
        if counter in name and value > result.before.get(name, value)
    ]
    for finding in finding_on_nodes(LAYER, cause, troubles, "error counters rose under load"):
        finding.exclude = list(finding.nodes) if cause == "gpu_hardware" else []
        yield finding
