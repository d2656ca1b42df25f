"""One training step, and the loss on held-out batches. Needs only torch."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def make_optimizer(model: nn.Module) -> torch.optim.AdamW:
    groups = [
        {"params": [each for each in model.parameters() if each.ndim >= 2], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def learning_rate(step: int, steps: int, peak: float, warmup: int) -> float:
    """A linear rise and then half a cosine, for `step` counted from 0."""
    if step < warmup:
        return peak * (step + 1) / warmup
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def _sum_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def _count_targets(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != -100).sum()


def _micro_batches(batch: Mapping[str, Tensor], rows: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Each is the model's arguments."""
    keys = [key for key in ("input_ids", "labels", "position_ids") if key in batch]
    return list(zip(*(batch[key].to(device).split(rows) for key in keys), strict=True))


def _loss(model: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    with torch.autocast(arguments[0].device.type, torch.bfloat16, enabled=arguments[0].is_cuda):
        return model(*arguments)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Mapping[str, Tensor],
    rate: float,
    micro_batch: int,
) -> Tensor:
    """Update the model. Returns the mean loss over the step's targets, on all ranks together."""
    device = next(model.parameters()).device
    parts = _micro_batches(batch, micro_batch, device)
    targets = _sum_over_ranks(_count_targets(batch["labels"]).to(device)).clamp(min=1)
    ranks = dist.get_world_size() if dist.is_initialized() else 1  # over which gradients are averaged
    total = torch.zeros((), device=device)
    for arguments in parts:
        more = arguments is not parts[-1]
        with model.no_sync() if more and isinstance(model, DistributedDataParallel) else nullcontext():
            loss = _loss(model, arguments)
            (loss * ranks / targets).backward()
        total += loss.detach()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad()
    return _sum_over_ranks(total) / targets


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Mapping[str, Tensor]], micro_batch: int) -> float:
    """The mean loss over these batches' targets, on all ranks together."""
    device = next(model.parameters()).device
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in batches:
        for arguments in _micro_batches(batch, micro_batch, device):
            sums += torch.stack([_loss(model, arguments).double(), _count_targets(arguments[1]).double()])
    total, targets = _sum_over_ranks(sums).tolist()
    return total / max(targets, 1)
