"""Sets up AdamW or Muon over a model's parameters, and schedules their learning rates."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from quintain.training.gpt.model import GPT

OPTIMIZERS = ("adamw", "muon")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str = "adamw"
    learning_rate: float = 6e-4
    muon_learning_rate: float = 0.02
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip: float = 1.0


def learning_rate_factor(step: int, steps: int, warmup: int) -> float:
    """Returns the fraction of the peak rate at `step`, from 0: a linear warm-up, and then a cosine decay."""
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Optimizers:
    """Muon, if it is chosen, takes the layers' matrices. AdamW takes the rest, and decays only matrices."""

    def __init__(self, model: GPT, settings: OptimizerSettings) -> None:
        matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
        embeddings = [model.tokens.weight, model.positions.weight]
        muon = settings.optimizer == "muon"
        groups = [
            {"params": embeddings if muon else embeddings + matrices, "weight_decay": settings.weight_decay},
            {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
        ]
        adamw = torch.optim.AdamW(groups, settings.learning_rate, (settings.beta1, settings.beta2), fused=True)
        self._all: list[torch.optim.Optimizer] = [adamw]
        if muon:
            # Decay is multiplied by the rate, and should shrink weights as quickly as under AdamW.
            decay = settings.weight_decay * settings.learning_rate / settings.muon_learning_rate
            self._all.append(torch.optim.Muon(matrices, settings.muon_learning_rate, decay))

    def step(self, factor: float) -> None:
        for optimizer in self._all:
            for group in optimizer.param_groups:
                group["lr"] = factor * optimizer.defaults["lr"]
            optimizer.step()

    def state_dict(self) -> list[dict[int, Any]]:
        """Returns only the moments: rates and decay come from the settings, which a later run may change."""
        return [optimizer.state_dict()["state"] for optimizer in self._all]

    def load_state_dict(self, states: list[dict[int, Any]]) -> None:
        for optimizer, state in zip(self._all, states, strict=True):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
