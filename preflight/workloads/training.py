"""A training run whose result one process can work out.

Rank r trains on batch r % BATCHES, with a loss weight of its own. So no two ranks have the same gradient, and yet
the mean over any number of ranks is a weighted sum of BATCHES gradients. All is float64, which TF32 leaves alone.
"""

from collections.abc import Callable

import torch
from torch import nn

BATCHES = 3
LEARNING_RATE = 0.05
TOLERANCE = 1e-9  # rounding stays under 1e-12; one rank missing among 100,000 shifts a gradient by 1e-5

Loss = Callable[[nn.Module, int], torch.Tensor]  # of a model on a numbered batch


def random(seed: int, *shape: int, device: torch.device) -> torch.Tensor:
    """Between -1 and 1. Drawn on the CPU, so that every kind of device gets the same numbers."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return (2 * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 1).to(device)


@torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
def randomize(model: nn.Module, seed: int) -> nn.Module:
    for position, tensor in enumerate([*model.parameters(), *model.buffers()]):
        tensor.copy_(random(1000 * seed + position, *tensor.shape, device=tensor.device) / tensor.shape[-1] ** 0.5)
    return model


def rank_loss(loss: Loss, model: nn.Module, step: int, rank: int, world_size: int) -> torch.Tensor:
    return loss(model, step * BATCHES + rank % BATCHES) * (1 + rank / world_size)


def mean_loss(loss: Loss, model: nn.Module, step: int, world_size: int) -> torch.Tensor:
    """The mean of `rank_loss` over all ranks."""
    terms = []
    for batch in range(min(BATCHES, world_size)):
        ranks = range(batch, world_size, BATCHES)
        weight = len(ranks) * (1 + (ranks[0] + ranks[-1]) / 2 / world_size)
        terms.append(loss(model, step * BATCHES + batch) * weight / world_size)
    return torch.stack(terms).sum()


def optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
