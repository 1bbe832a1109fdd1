"""After a collective has failed: can this node's GPUs copy to each other at all? Evidence only; it fails nothing."""

import itertools

import torch

from preflight.host import cuda, pci
from preflight.runner.context import Context

CPU = torch.device("cpu")
ELEMENTS = 2**20


def probe(ctx: Context) -> None:
    with ctx.step("read IOMMU and ACS"):
        ctx.device = cuda.bind(ctx.local_rank)
        # Only the job's own GPUs, where the trial names them: the others may be at work.
        local_ranks = ctx.parameters.get("local_ranks") or range(cuda.visible_count())
        names = {device: cuda.identify(device)[1] or str(device) for device in map(cuda.pick, local_ranks)}
        ctx.record("iommu", {name: pci.iommu(name) for name in names.values()})
        ctx.record("acs", {bridge: on for name in names.values() for bridge, on in pci.acs(name).items()})

    copies: list[dict[str, object]] = []
    for source, target in itertools.permutations(names, 2):
        with ctx.step(f"copy from GPU {names[source]} to GPU {names[target]}"):
            sent = torch.arange(ELEMENTS, dtype=torch.int32, device=CPU) + len(copies) + 1  # unlike any earlier copy
            arrived = torch.zeros(ELEMENTS, dtype=torch.int32, device=target).copy_(sent.to(source))
            wrong = int((arrived.to(CPU) != sent).count_nonzero())
            direct = torch.cuda.can_device_access_peer(source, target)
        copies.append({"from": names[source], "to": names[target], "direct": direct, "wrong_share": wrong / ELEMENTS})
        ctx.record("copies", copies)  # each time, since the next may hang
