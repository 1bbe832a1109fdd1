"""From one layer's evidence to its judgement, and from a report's findings to its status."""

from collections import defaultdict

from preflight.diagnose import all_reduce, environment, failures, rendezvous
from preflight.diagnose.causes import CAUSES
from preflight.diagnose.culprits import charge, who
from preflight.diagnose.evidence import Judge, Judgement, LayerEvidence
from preflight.diagnose.gpu import device, transports
from preflight.diagnose.network import judge as network
from preflight.diagnose.policy import Policy
from preflight.report.model import EXIT_BAD_NODES, EXIT_FAILED, EXIT_OUR_FAULT, EXIT_PASSED, Finding, Report

_JUDGES: dict[str, tuple[Judge, ...]] = {
    "rendezvous": (rendezvous.judge,),
    "environment": (environment.judge,),
    "device": (device.judge,),
    "network": (network.judge,),
    "all_reduce": (all_reduce.judge, transports.judge),
}


def judge_layer(evidence: LayerEvidence, policy: Policy) -> Judgement:
    judgement = Judgement(warnings=_probe_warnings(evidence), detail=_recorded_detail(evidence))
    for part in (judge(evidence) for judge in _JUDGES.get(evidence.layer, ())):
        judgement.failures += part.failures
        judgement.warnings += part.warnings
        judgement.notes += part.notes
        judgement.bandwidth += part.bandwidth
        judgement.detail = part.detail or judgement.detail
    judgement = policy.apply(judgement, evidence.nodes)
    # A rank that did not finish cannot be ignored: the layers after it could not run.
    named = {(finding.cause, rank) for finding in judgement.failures for rank in finding.ranks}
    for finding in failures.judge(evidence):
        if not finding.ranks or not all((finding.cause, rank) in named for rank in finding.ranks):
            judgement.failures.append(finding)
    judgement.failures.sort(key=lambda finding: not (finding.ranks or finding.nodes))
    return judgement


def _recorded_detail(evidence: LayerEvidence) -> str:
    return next((str(rank.records.get("_detail", "")) for rank in evidence.ranks), "")  # only the first records it


def _probe_warnings(evidence: LayerEvidence) -> list[Finding]:
    by_text = defaultdict(list)
    for rank in evidence.ranks:
        for text in dict.fromkeys(rank.warnings):
            by_text[text].append(rank)
    return [charge(evidence, "probe_warning", f"{who(ranks)}: {text}", ranks) for text, ranks in by_text.items()]


def conclude(report: Report, stopped_by: int | None = None) -> None:
    """Sets the status and the exit code. A fault that was found stands, even if a signal came after."""
    for finding in (*report.findings, *report.warnings):
        if not finding.advice and finding.cause in CAUSES:
            finding.advice = [CAUSES[finding.cause].fix]
    excluded = {node for finding in report.findings for node in finding.exclude}
    if len(report.nodes) > 1 and excluded >= {node.name for node in report.nodes}:
        for finding in report.findings:
            finding.exclude = []
    failure = report.failure
    if failure and failure.cause == "internal_error":
        report.status, report.exit_code = "error", EXIT_OUR_FAULT
    elif failure:
        report.status, report.exit_code = "fail", EXIT_BAD_NODES if failure.exclude else EXIT_FAILED
    elif stopped_by:
        report.status, report.exit_code = "interrupted", 128 + stopped_by
    else:
        report.status, report.exit_code = "pass", EXIT_PASSED
