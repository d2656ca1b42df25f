"""Defines GPT-2.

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

    @property
    def padded_vocab_size(self) -> int:
        """Rounds the vocabulary up, since a GPU multiplies matrices far quicker if their sides are multiples of 128."""
        return -(-self.vocab_size // 128) * 128

    @property
    def matrix_weights(self) -> int:
        return (12 * self.layers * self.width + self.vocab_size) * self.width

    def flops_per_token(self, seq_len: int) -> int:
        """Counts the operations of the forward and backward passes, as PaLM's paper does."""
        return 6 * self.matrix_weights + 12 * self.layers * self.width * seq_len


class KVCache:
    """Holds the keys and values of the tokens seen so far, while one sequence is generated."""

    def __init__(self, shape: Architecture, device: torch.device) -> None:
        self.length = 0
        head_width = shape.width // shape.heads
        self.layers = torch.empty(shape.layers, 2, 1, shape.heads, shape.context, head_width, device=device)


class TransformerLayer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.LayerNorm(shape.width)
        self.attention_in = nn.Linear(shape.width, 3 * shape.width)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width)

    def forward(self, x: Tensor, allowed: Tensor | None, cached: Tensor | None) -> Tensor:  # [B, T, C]
        """`cached` holds earlier keys and values, and room for these. Without `allowed`, attention is causal."""
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (each.transpose(1, 2) for each in projected.unbind(2))  # [B, heads, T, C / heads]
        if cached is not None:
            cached[:, :, :, -x.shape[1] :] = torch.stack([key, value])
            key, value = cached
        attended = F.scaled_dot_product_attention(query, key, value, allowed, is_causal=allowed is None)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    padding: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.padded_vocab_size, shape.width)  # also the output layer
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.ModuleList(TransformerLayer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        # Added to the logits, so that the rows which only pad the vocabulary get no probability.
        self.register_buffer("padding", (torch.arange(shape.padded_vocab_size) >= shape.vocab_size) * -1e9, False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # Each layer adds twice to the residual stream, whose variance should not grow with depth.
                scale = math.sqrt(2 * shape.layers) if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 / scale)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    @property
    def device(self) -> torch.device:
        return self.padding.device

    def hidden(self, input_ids: Tensor, position_ids: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """[B, T] -> [B, T, C]. With `position_ids`, which count from 0 in each document, none attends to another."""
        start, device = cache.length if cache else 0, input_ids.device
        columns = torch.arange(stop := start + input_ids.shape[1], device=device)
        allowed = None
        if position_ids is not None:
            allowed = (columns >= (columns - position_ids)[:, None, :, None]).tril()
        elif start:
            allowed = columns <= columns[start:, None]
        x = self.tokens(input_ids) + self.positions(columns[start:] if position_ids is None else position_ids)
        if torch.is_autocast_enabled(device.type):  # which by itself would leave the residual stream in 32 bits
            x = x.to(torch.get_autocast_dtype(device.type))
        for layer, block in enumerate(self.blocks):
            x = block(x, allowed, cache.layers[layer, :, :, :, :stop] if cache else None)
        if cache:
            cache.length = stop
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:  # [..., C] -> [..., V]
        return F.linear(hidden, self.tokens.weight[: self.shape.vocab_size])

    def forward(self, input_ids: Tensor, labels: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Returns the loss summed over targets. `labels` are unshifted, and -100 where there is no target."""
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        logits = F.linear(self.hidden(input_ids, position_ids).flatten(0, 1), self.tokens.weight, self.padding)
        return F.cross_entropy(logits.float(), targets.flatten(), reduction="sum")
