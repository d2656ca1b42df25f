"""Builds the inputs that keep a model's attention within each document of a block. Needs only torch."""

import torch
from torch import Tensor


def cu_seqlens(doc_ids: Tensor) -> Tensor:
    """Returns each document's offset in the flattened batch, then the total, in int32 for variable-length kernels.

    A row's padding counts as one more document.
    """
    first = torch.ones_like(doc_ids, dtype=torch.bool)
    first[:, 1:] = doc_ids[:, 1:] != doc_ids[:, :-1]
    return torch.cat([first.flatten(), first.new_ones(1)]).nonzero().flatten().int()


def document_mask(doc_ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a causal, block-diagonal mask to add to attention scores: `[rows, 1, positions, positions]`.

    It suits `scaled_dot_product_attention`, and the `attention_mask` of a Hugging Face model of this `dtype`.
    """
    allowed = (doc_ids[:, None, :, None] == doc_ids[:, None, None, :]).tril()
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)
