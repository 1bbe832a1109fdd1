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
        wanted = ctx.parameters.get("local_ranks")
        devices = [cuda.pick(rank) for rank in range(cuda.visible_count()) if wanted is None or rank in wanted]
        names = {device: cuda.identify(device)[1] or str(device) for device in devices}
        ctx.record("iommu", {name: pci.iommu(name) for name in names.values()})
        ctx.record("acs", {bridge: on for name in names.values() for bridge, on in pci.acs(name).items()})

    direct, wrong = 0, []
    for made, (source, target) in enumerate(itertools.permutations(devices, 2), 1):
        path = f"from GPU {names[source]} to GPU {names[target]}"
        with ctx.step(f"copy {path}"):
            sent = torch.arange(ELEMENTS, dtype=torch.int32, device=CPU) + made  # unlike any earlier copy
            arrived = torch.zeros(ELEMENTS, dtype=torch.int32, device=target).copy_(sent.to(source))
            if not torch.equal(arrived.to(CPU), sent):
                wrong.append(path)
            direct += torch.cuda.can_device_access_peer(source, target)
        # Each time, since the next may hang.
        ctx.record("copies", {"made": made, "direct": direct, "wrong": len(wrong), "first_wrong": wrong[:1]})
