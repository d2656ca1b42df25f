"""GPT-2. Needs only torch.

Shapes: B rows, T positions, C width, V vocabulary.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    width: int
    context: int
    vocab_size: int


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.LayerNorm(shape.width)
        self.attention_in = nn.Linear(shape.width, 3 * shape.width)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width)

    def forward(self, x: Tensor, allowed: Tensor | None) -> Tensor:  # [B, T, C], [B, 1, T, T]
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [B, heads, T, C / heads]
        attended = F.scaled_dot_product_attention(query, key, value, allowed, is_causal=allowed is None)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)  # also the output layer
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # Each layer adds twice to the residual stream, whose variance should not grow with depth.
                scale = math.sqrt(2 * shape.layers) if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 / scale)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def hidden(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:  # [B, T] -> [B, T, C]
        """With `position_ids`, which count from 0 in each document, no document attends to another."""
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        allowed = None if position_ids is None else (columns >= (columns - position_ids)[:, None, :, None]).tril()
        x = self.tokens(input_ids) + self.positions(columns if position_ids is None else position_ids)
        for block in self.blocks:
            x = block(x, allowed)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:  # [..., C] -> [..., V]
        return F.linear(hidden, self.tokens.weight)

    def forward(self, input_ids: Tensor, labels: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """The loss summed over targets. `labels` are unshifted, and -100 where there is no target."""
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        logits = self.logits(self.hidden(input_ids, position_ids))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
