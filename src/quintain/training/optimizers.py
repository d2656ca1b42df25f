"""AdamW or Muon over a model's parameters, and the schedule of their rates. Needs only torch."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from quintain.training.model import GPT

OPTIMIZERS = ("adamw", "muon")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    optimizer: str = "adamw"
    learning_rate: float = 6e-4
    muon_learning_rate: float = 0.02
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip: float = 1.0


def rate_share(step: int, steps: int, warmup: int) -> float:
    """Of the peak rate: a linear rise and then half a cosine, for `step` counted from 0."""
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Optimizers:
    """Muon, if it is chosen, takes the blocks' matrices. AdamW takes the rest, and decays only matrices."""

    def __init__(self, model: GPT, recipe: Recipe) -> None:
        inner, outer = (
            [each for each in model.blocks.parameters() if each.ndim == 2],
            [model.tokens.weight, model.positions.weight],
        )
        muon = recipe.optimizer == "muon"
        groups = [
            {"params": outer if muon else outer + inner, "weight_decay": recipe.weight_decay},
            {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
        ]
        adamw = torch.optim.AdamW(groups, recipe.learning_rate, (recipe.beta1, recipe.beta2), fused=True)
        self._all: list[torch.optim.Optimizer] = [adamw]
        if muon:
            # Decay is multiplied by the rate, and should shrink weights as quickly as under AdamW.
            decay = recipe.weight_decay * recipe.learning_rate / recipe.muon_learning_rate
            self._all.append(torch.optim.Muon(inner, recipe.muon_learning_rate, decay))

    def step(self, share: float) -> None:
        for optimizer in self._all:
            for group in optimizer.param_groups:
                group["lr"] = share * optimizer.defaults["lr"]
            optimizer.step()

    def state_dict(self) -> list[dict[int, Any]]:
        """The moments alone: rates and decay come from the recipe, which a later run may change."""
        return [optimizer.state_dict()["state"] for optimizer in self._all]

    def load_state_dict(self, states: list[dict[int, Any]]) -> None:
        for optimizer, state in zip(self._all, states, strict=True):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
