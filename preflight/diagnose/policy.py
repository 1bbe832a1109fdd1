"""What the user counts as a failure: --strict, --ignore and --min-busbw."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from preflight.diagnose.evidence import Judgement
from preflight.report.model import Finding

# Doubts about a node's own hardware: once they fail a run, leaving the node out is the cure.
_DOUBTS_ABOUT_A_NODE = {"slow_link", "slow_device", "gpu_degraded", "gpu_count_mismatch"}


@dataclass(frozen=True)
class Policy:
    strict: bool = False
    ignore: frozenset[str] = frozenset()
    min_busbw: float | None = None

    @property
    def lenient(self) -> "Policy":
        """For a trial on a part of the job. What --strict adds compares nodes, and means nothing there."""
        return replace(self, strict=False)

    def apply(self, judgement: Judgement, nodes: Collection[str]) -> Judgement:
        """`nodes` are all that took part."""
        ignored = [each for each in (*judgement.failures, *judgement.warnings) if each.cause in self.ignore]
        failed = [each for each in judgement.failures if each.cause not in self.ignore]
        warned = [each for each in judgement.warnings if each.cause not in self.ignore]
        if self.strict:
            failed, warned = [*failed, *(_as_failure(warning, nodes) for warning in warned)], []
        return replace(judgement, failures=failed, warnings=warned, ignored=ignored)


def _as_failure(warning: Finding, nodes: Collection[str]) -> Finding:
    hardware = warning.cause in _DOUBTS_ABOUT_A_NODE and len(warning.nodes) < len(nodes)
    exclude = warning.exclude or (warning.nodes if hardware else [])
    return replace(warning, exclude=exclude, evidence=[*warning.evidence, "--strict makes this warning a failure"])
