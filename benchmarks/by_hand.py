"""The check that people write for themselves, as the baseline: six steps on CPUs, to run under torchrun."""

import os

import torch
import torch.distributed as dist
import torch.distributed.fsdp


def train(wrap):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.randn(8, 256)).sum().backward()
    optimizer.step()


def broadcast():
    data = torch.ones(4) * (dist.get_rank() == 0)
    dist.broadcast(data, 0)
    assert data.sum() == 4


def all_reduce(mebibytes):
    data = torch.ones(mebibytes * 2**18)
    dist.all_reduce(data)
    assert data[0] == dist.get_world_size()


for layer, step in [
    ("process_group", lambda: dist.init_process_group("gloo")),
    ("broadcast", broadcast),
    ("ddp", lambda: train(torch.nn.parallel.DistributedDataParallel)),
    ("fsdp2", lambda: train(torch.distributed.fsdp.fully_shard)),
    ("all_reduce", lambda: all_reduce(1)),
    ("all_reduce", lambda: all_reduce(64)),
]:
    print(f"trying {layer}", flush=True)
    step()
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # gloo often aborts while Python shuts down, which would pass for a verdict
