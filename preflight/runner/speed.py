"""After a healthy run: is it also fast enough?"""

from preflight.diagnose import all_reduce
from preflight.diagnose.evidence import Judgement
from preflight.report.model import Finding, Report
from preflight.runner.lead import Lead


async def check(lead: Lead) -> None:
    if (floor := lead.options.policy.min_busbw) is not None:
        _hold_to_floor(lead, floor)


def below_floor(report: Report, floor: float) -> Judgement:
    """Holds the job's all-reduce to --min-busbw."""
    measured = all_reduce.peak(report.bandwidth)
    if measured is None:
        summary = f"--min-busbw asks for {floor:g} GB/s, but one rank has no bandwidth to measure"
        return Judgement(failures=[Finding("all_reduce", "slow_link", summary, advice=["Run on two ranks or more."])])
    if measured.busbw_gbps >= floor:
        return Judgement()
    summary = f"all-reduce bus bandwidth is {measured.busbw_gbps:.3g} GB/s, under the {floor:g} GB/s of --min-busbw"
    return Judgement(failures=[Finding("all_reduce", "slow_link", summary)])


def _hold_to_floor(lead: Lead, floor: float) -> None:
    judgement = lead.options.policy.apply(below_floor(lead.report, floor), lead.cluster.nodes)
    lead.record(judgement)
    for layer in lead.report.layers:
        if judgement.failures and layer.name == "all_reduce":
            layer.status = "fail"
