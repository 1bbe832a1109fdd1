"""The first stage: who came, each node by itself, and the nodes compared."""

import statistics
from collections import defaultdict
from dataclasses import replace

from preflight.accept.ledger import Ledger
from preflight.diagnose import pairing
from preflight.diagnose.evidence import Judgement, LayerEvidence
from preflight.diagnose.verdict import judge_layer
from preflight.report.model import Finding, LayerResult
from preflight.runner import layers
from preflight.runner.trial import LayerOutcome, Outcome, Trial
from preflight.suite.meter import message_bytes, run_all
from preflight.suite.plan import import_failures
from preflight.words import count, name_nodes

_COMPARED = ("environment", "device")  # their judges look for the odd one out


def call_roll(ledger: Ledger) -> bool:
    """False if the job itself is malformed, so that nothing can be learnt about its nodes."""
    cluster, findings = ledger.lead.cluster, ledger.report.findings
    if any(finding.cause != "missing_ranks" for finding in findings):
        ledger.finish_layer(LayerResult("rendezvous"))
        return False
    for finding in list(findings):
        if finding.exclude:
            ledger.reject(finding, finding.nodes)
        else:
            ledger.fail(finding, set_aside=finding.nodes)
    for finding in import_failures(cluster):
        _reject_unless_everywhere(ledger, finding)
    return True


async def test(ledger: Ledger, pair_seconds: float) -> None:
    lead, nodes = ledger.lead, list(ledger.remaining)
    chosen = [*lead.options.chosen_layers, layers.find("collectives")]
    parameters = {"bytes": message_bytes(lead.report.backend)}
    trials = [
        Trial(chosen, ledger.ranks[node], lead.timeout, parameters=parameters, policy=ledger.lenient) for node in nodes
    ]
    outcomes = dict(zip(nodes, await run_all(lead, trials), strict=True))
    by_layer: dict[str, list[LayerOutcome]] = defaultdict(list)
    for node, outcome in outcomes.items():
        for layer in outcome.layers:
            by_layer[layer.result.name].append(layer)
            if layer.result.name != "collectives":
                ledger.mark([node], layer.result.name, layer.result.status)
    _reject_failures(ledger, {node: each for node, each in outcomes.items() if not ledger.reject_the_lost(each)})
    for name, results in by_layer.items():
        _compare(ledger, name, results)
    # A first guess: a pair takes about as long as a node, and all together longer.
    taken = statistics.median(sum(layer.result.seconds for layer in each.layers) for each in outcomes.values())
    ledger.estimates |= {"pairs": min(pairing.round_count(len(nodes)) * taken, pair_seconds), "together": 4 * taken}
    ledger.summaries += (_summary(results) for name, results in by_layer.items() if name != "collectives")


def _summary(outcomes: list[LayerOutcome]) -> LayerResult:
    results = [each.result for each in outcomes]
    if all(result.status == "skipped" for result in results):
        return results[0]
    passed = sum(result.status in ("pass", "warn") for result in results)
    detail = f"{passed} of {count(len(results), 'node')} passed alone"
    return LayerResult(results[0].name, "pass", max(result.seconds for result in results), detail)


def _reject_failures(ledger: Ledger, outcomes: dict[str, Outcome]) -> None:
    failures = {node: outcome.failures for node, outcome in outcomes.items() if outcome.failures}
    kinds = {(found[0].layer, found[0].cause) for found in failures.values()}
    if len(kinds) == 1 and len(failures) == len(outcomes) > 1:
        first = next(iter(failures.values()))[0]
        _reject_unless_everywhere(ledger, replace(first, nodes=list(failures)))
        return
    for node, found in failures.items():
        for finding in found:
            ledger.reject(replace(finding, nodes=[node], affected=[]), [node])


def _reject_unless_everywhere(ledger: Ledger, finding: Finding) -> None:
    if len(finding.nodes) > 1 and ledger.remaining.keys() <= set(finding.nodes):
        seen = f"{name_nodes(finding.nodes)} all fail alike, which points at the software or the set-up"
        ledger.fail(replace(finding, exclude=[], evidence=[seen, *finding.evidence]), set_aside=finding.nodes)
    else:
        ledger.reject(finding, finding.nodes)


def _compare(ledger: Ledger, layer: str, results: list[LayerOutcome]) -> None:
    """Judges a layer as if the nodes that passed it had run it together. One node's notes would not fit the job."""
    cluster = ledger.lead.cluster
    results = [each for each in results if each.evidence.nodes[0] in ledger.remaining]
    if layer in _COMPARED and results:
        ranks = [rank for each in results for rank in each.evidence.ranks]
        evidence = LayerEvidence(layer, cluster.backend, ranks, cluster.environments, alone=True)
        judgements = [judge_layer(evidence, ledger.lenient)]
    else:
        judgements = [Judgement(warnings=each.judgement.warnings, ignored=each.judgement.ignored) for each in results]
    for judgement in judgements:
        ledger.reject_or_doubt(judgement)
