"""All-gather, reduce-scatter, all-to-all and send/receive. Each is checked, then timed as nccl-tests does."""

from preflight.runner.context import Context
from preflight.words import size
from preflight.workloads.collectives import BESIDES_ALL_REDUCE, affordable
from preflight.workloads.timing import record_timings, seconds_per_call

SMALLER_SIZES = (2**12, 2**16, 2**20, 2**24)
BUDGET_SECONDS = 0.05


def probe(ctx: Context) -> None:
    if ctx.world_size == 1:
        return
    largest = affordable(ctx, ctx.parameters["bytes"])
    smaller = [length for length in SMALLER_SIZES if length < largest and ctx.parameters.get("every_size")]
    timings = []
    for prepare in BESIDES_ALL_REDUCE:
        for length in (*smaller, largest):
            with ctx.step(f"{prepare.__name__} of {size(length)}"):
                collective = prepare(ctx, length)
                seconds = seconds_per_call(ctx, collective.call, collective.checked_call(ctx), BUDGET_SECONDS)
            timing = {"collective": prepare.__name__, "scope": "job", "bytes": collective.bytes, "seconds": seconds}
            timings.append(timing | {"ranks": ctx.world_size})
    with ctx.step("average the timings"):
        record_timings(ctx, timings)
