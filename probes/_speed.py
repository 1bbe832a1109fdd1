"""The best all-reduce that a small group can do, for comparison with other groups."""

import torch
import torch.distributed as dist

from preflight.runner.context import Context
from preflight.words import size
from preflight.workloads.collectives import affordable, all_reduce
from preflight.workloads.timing import agree, timed

BUDGET_SECONDS = 0.15
FEWEST_CALLS, MOST_CALLS = 2, 20


def probe(ctx: Context) -> None:
    length = affordable(ctx, ctx.parameters["bytes"])
    what = f"all-reduce of {size(length)}"
    with ctx.step(what):
        collective = all_reduce(ctx, length)
        first = collective.checked_call(ctx)

    with ctx.step(f"time the {what}"):
        calls = max(FEWEST_CALLS, min(MOST_CALLS, int(BUDGET_SECONDS / agree(ctx, first))))
        times = torch.tensor([timed(ctx, collective.call) for _ in range(calls)], device=ctx.device)
        # A call takes as long as its slowest rank. The best call counts, since a busy host can only slow one down.
        dist.all_reduce(times, dist.ReduceOp.MAX)

    if ctx.rank == 0:
        timing = {"collective": "all_reduce", "scope": "job", "bytes": length, "ranks": ctx.world_size}
        ctx.record("timings", [timing | {"seconds": times.min().item()}])
