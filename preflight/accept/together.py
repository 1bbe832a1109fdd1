"""The stages that take all the remaining nodes at once. Each starts over without a node that it finds at fault."""

import math
import time
from dataclasses import replace

from preflight.accept.ledger import Ledger
from preflight.accept.requirements import Profile
from preflight.accept.soak import FEWEST_SLICES, Soak
from preflight.diagnose.evidence import Judgement
from preflight.diagnose.gpu import transports
from preflight.experiments.bench import investigate
from preflight.report.model import Finding
from preflight.report.standing import culprits
from preflight.runner import layers
from preflight.runner.trial import LayerOutcome, Outcome, Trial
from preflight.suite import speed
from preflight.suite.meter import message_bytes, rows_of, run_all
from preflight.words import count, duration

_SLICE_SECONDS = 30


async def network(ledger: Ledger) -> None:
    """Before the pairs, since with all nodes in view a fault is named in seconds, and named better."""
    lead = ledger.lead
    while len(ledger.remaining) > 1 and "network" not in lead.options.skipped:
        before = len(ledger.remaining)
        trial = Trial([layers.find("network")], ledger.ranks_of(ledger.remaining), lead.timeout, policy=ledger.lenient)
        (outcome,) = await run_all(lead, [trial])
        if ledger.reject_the_lost(outcome):
            continue
        layer = outcome.layers[0]
        ledger.summaries = [
            replace(each, seconds=each.seconds + layer.result.seconds, detail=layer.judgement.detail)
            if each.name == "network"
            else each
            for each in ledger.summaries
        ]
        links = []
        for finding in ledger.weigh(layer.judgement):
            if finding.exclude and not culprits(finding):
                links.append(finding)
            else:
                _reject_or_give_up(ledger, finding, finding.exclude or _minority(ledger, finding))
        if len(ledger.remaining) in (before, 0, 1):
            for finding in links:
                ledger.hold_link(finding)
            return


async def everyone(ledger: Ledger, profile: Profile) -> None:
    lead = ledger.lead
    ledger.begin("together")
    while ledger.remaining:
        outcome = await _run_job(ledger, list(ledger.remaining))
        if ledger.reject_the_lost(outcome):
            continue
        if outcome.failures:
            await _find_culprit(ledger, outcome)
        elif not _enter_warnings(ledger, outcome):
            lead.report.bandwidth += rows_of(outcome, "all_reduce") + rows_of(outcome, "collectives")
            lead.report.transports = sorted(
                {name for each in outcome.layers for name in transports.used(each.evidence)}
            )
            for layer in outcome.layers:
                ledger.lead.keep_measurements(layer.evidence)
            await _hold_to_floors(ledger, profile)
            detail = next(each.result.detail for each in outcome.layers if each.result.name == "all_reduce")
            return ledger.finish(f"{count(len(ledger.remaining), 'node')}, {detail}", ledger.remaining)
    ledger.finish("")


async def _run_job(ledger: Ledger, nodes: list[str]) -> Outcome:
    lead = ledger.lead
    chosen = [*lead.options.chosen_layers, layers.find("collectives")]
    parameters = {"bytes": message_bytes(lead.report.backend), "every_size": True}
    trial = Trial(chosen, ledger.ranks_of(nodes), lead.timeout, parameters=parameters, policy=ledger.lenient)
    return (await run_all(lead, [trial]))[0]


def _enter_warnings(ledger: Ledger, outcome: Outcome) -> bool:
    """True if one of them cost a node its place. The first two layers were compared when the nodes ran alone."""
    before = len(ledger.remaining)
    for layer in outcome.layers:
        if layer.result.name not in ("environment", "device"):
            ledger.reject_or_doubt(layer.judgement)
    return len(ledger.remaining) < before


async def _find_culprit(ledger: Ledger, outcome: Outcome) -> None:
    """Sets some node aside, or else all. A fault may come with a rank and not with its node, so ranks are moved on."""
    nodes = list(ledger.remaining)
    if proven := [finding for finding in outcome.failures if finding.exclude]:
        for finding in proven:
            ledger.reject(finding, finding.exclude)
        return
    finding = outcome.failures[0]
    if suspects := _minority(ledger, finding):
        again = await _run_job(ledger, [*nodes[1:], nodes[0]])
        if ledger.reject_the_lost(again):
            return
        finding.reproducible = bool(again.failures)
        if not again.failures:
            return ledger.fail(finding, set_aside=suspects)
        if set(again.failures[0].nodes) == set(suspects):
            finding.evidence.insert(0, "it stayed with the node when every node was given other ranks")
            return ledger.reject(finding, suspects)
        finding.evidence.insert(0, f"with other ranks for every node, it moved: {again.failures[0].summary}")
        finding.nodes = []
    ledger.fail(finding, set_aside=nodes)
    if len(ledger.report.findings) == 1 and finding.layer != ledger.stage:  # as in an ordinary run that failed
        ledger.finish("")
        ledger.close(accepted=())
        await investigate(ledger.lead, outcome)
        if finding.exclude:
            ledger.reject(finding, finding.exclude)


def _minority(ledger: Ledger, finding: Finding) -> list[str]:
    nodes = culprits(finding) if finding.ranks else []
    return nodes if 2 * len(nodes) <= len(ledger.remaining) else []


def _reject_or_give_up(ledger: Ledger, finding: Finding, blamed: list[str]) -> None:
    if blamed:
        ledger.reject(finding, blamed)
    else:
        ledger.fail(finding, set_aside=list(ledger.remaining))


async def _hold_to_floors(ledger: Ledger, profile: Profile) -> None:
    lead, asked = ledger.lead, ledger.lead.options.policy.min_busbw
    floor = max(asked or 0, profile.get("bandwidth.job", 0))
    for finding in await speed.measure_up_to(lead, ledger.ranks_of(ledger.remaining), floor):
        ledger.fail(finding, set_aside=list(ledger.remaining))
    if asked and (missed := speed.below_floor(lead.report, asked)):
        missed.layer = ledger.stage
        for finding in ledger.weigh(Judgement(failures=[missed])):
            ledger.doubt(finding)


async def soak(ledger: Ledger, seconds: float) -> None:
    lead, seen = ledger.lead, Soak(ledger.report.backend)
    ledger.begin("soak")
    slices = max(FEWEST_SLICES, math.ceil(seconds / _SLICE_SECONDS))
    parameters = {"bytes": message_bytes(lead.report.backend), "seconds": seconds / slices}
    left, started = slices, time.monotonic()

    def take(layer: LayerOutcome) -> None:
        nonlocal left
        if layer.result.name == "soak" and not layer.judgement.failures:
            left -= 1
            seen.add(layer.evidence)
            ledger.acceptance.soak = seen.results()
            ledger.progress(f"{duration(round(time.monotonic() - started))} under load", left * seconds / slices)
            ledger.save()

    try:
        while left and ledger.remaining:
            # One trial for all the slices, so that the devices get no pause in which to cool.
            chosen = [layers.find("process_group"), *[layers.find("soak")] * left]
            trial = Trial(chosen, ledger.ranks_of(ledger.remaining), lead.timeout, parameters=parameters)
            outcome = await lead.cluster.run(trial, take)
            for finding in () if ledger.reject_the_lost(outcome) else outcome.failures[:1]:
                _reject_or_give_up(ledger, finding, _minority(ledger, finding))
    finally:  # a time limit must not lose what was seen
        ledger.reject_or_doubt(seen.judge(), keep_testing=True)
    rounds = max((result.rounds for result in ledger.acceptance.soak), default=0)
    ledger.finish(f"{count(rounds, 'round')} of matmuls and collectives", ledger.remaining)
