"""One slice of a soak: matmuls and collectives by turns, all checked. Wrong results are counted, not raised."""

import time
from collections import Counter
from collections.abc import Callable

import psutil
import torch

from preflight.errors import Fault
from preflight.host import cuda, nvml, rdma
from preflight.runner.context import Context
from preflight.workloads import collectives
from preflight.workloads.matmul import MOST_TILES, operands
from preflight.workloads.timing import agree, timed

MATMUL_SECONDS = 0.25  # of each round


def probe(ctx: Context) -> None:
    wrong: Counter[str] = Counter()
    example: dict[str, str] = {}

    def tally(kind: str, check: Callable[[], None]) -> None:
        try:
            check()
        except Fault as fault:
            wrong[kind] += 1
            example.setdefault(kind, str(fault))

    started, before = time.monotonic(), read_gauges(ctx)
    length = collectives.affordable(ctx, ctx.parameters["bytes"])
    kinds = (collectives.all_reduce, *collectives.BESIDES_ALL_REDUCE) if ctx.world_size > 1 else ()
    multiply, check_product = matmul(ctx)
    matmul_times: list[float] = []
    collective_times: list[float] = []
    while not collective_times or agree(ctx, time.monotonic() - started) < ctx.parameters["seconds"]:
        with ctx.step("matmul under load"):
            until = time.monotonic() + MATMUL_SECONDS
            while time.monotonic() < until or not matmul_times:
                matmul_times.append(timed(ctx, multiply))
                tally("matmul", check_product)
        agree(ctx, 0)  # so that waiting for the slowest matmul is not timed below
        collective_times.append(0.0)
        for prepare in kinds:
            with ctx.step(f"{prepare.__name__} under load"):
                collective = prepare(ctx, length)
                collective_times[-1] += timed(ctx, collective.call)
                tally("collective", collective.check)

    times = {"matmul_seconds": min(matmul_times), "collectives_seconds": min(collective_times)}
    counts = {"seconds": time.monotonic() - started, "rounds": len(collective_times), "wrong": wrong}
    ctx.record("soak", {**times, **counts, "example": example, "before": before, "after": read_gauges(ctx)})


def matmul(ctx: Context) -> tuple[Callable[[], object], Callable[[], None]]:
    dtype, tiles = (torch.float16, MOST_TILES) if ctx.device.type == "cuda" else (torch.float32, 2)
    left, right, answer = operands(tiles, ctx.device, dtype)
    product = torch.empty_like(answer)
    return lambda: torch.mm(left, right, out=product), lambda: ctx.check("matmul", product, answer)


def read_gauges(ctx: Context) -> dict[str, float]:
    """Temperatures and error counters: this rank's GPU's, and the node's if the rank speaks for it."""
    gauges = {}
    with ctx.step("read temperatures and error counters"):
        if ctx.backend == "nccl":
            gpu = nvml.describe(*cuda.identify(ctx.device))
            for name in ("temperature_c", "uncorrected_ecc_errors", "pcie_replays"):
                gauges[f"gpu {gpu.get('pci') or ctx.local_rank} {name}"] = gpu.get(name)
        if ctx.seat.index_on_node == 0:
            for port in rdma.ports():
                gauges |= {f"rdma {port['device']}:{port['port']} {name}": n for name, n in port["counters"].items()}
            traffic = psutil.net_io_counters()
            gauges["network errors"] = traffic.errin + traffic.errout if traffic else None
    return {name: value for name, value in gauges.items() if value is not None}
