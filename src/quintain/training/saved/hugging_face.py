"""Reads and writes GPT-2 in Hugging Face's layout."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from quintain.columns.tokens.hugging_face import as_tokenizer_json
from quintain.columns.tokens.tokenizer import Tokenizer
from quintain.errors import QuintainError
from quintain.training.gpt.model import GPT, Architecture

_NAMES = {
    "tokens": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "blocks": "h",
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
_SIZES = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "context": "n_positions",
    "vocab_size": "vocab_size",
}
# Our model supports only these values, which are also Hugging Face's defaults.
_FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def _their_name(name: str) -> str:
    return ".".join(_NAMES.get(part, part) for part in name.split("."))


def _transposed(name: str, tensor: Tensor) -> Tensor:
    """Converts a tensor in either direction: Hugging Face stores the layers' matrices transposed."""
    return (tensor.T if name.startswith("blocks") and tensor.ndim == 2 else tensor).contiguous()


def read_shape(name: str, config_file: Path) -> Architecture:
    config = json.loads(config_file.read_bytes())
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise QuintainError(f"{name} has {key} = {config[key]!r}, not {value!r}. Choose a plain GPT-2.")
    return Architecture(**{ours: config[theirs] for ours, theirs in _SIZES.items()})


def read_weights(shape: Architecture, file: Path) -> dict[str, Tensor]:
    stored = {name.removeprefix("transformer."): each for name, each in safetensors.torch.load_file(file).items()}
    with torch.device("meta"):
        names = list(GPT(replace(shape, vocab_size=1)).state_dict())
    weights = {name: _transposed(name, stored[_their_name(name)].float()) for name in names}
    # The padding rows get the mean embedding, which is a harmless start for tokens that a later run adds.
    tokens = weights["tokens.weight"]
    weights["tokens.weight"] = torch.cat([tokens, tokens.mean(0).expand(shape.padded_vocab_size - len(tokens), -1)])
    return weights


def files(model: GPT, tokenizer: Tokenizer | None, bos_id: int | None, eos_id: int) -> dict[str, bytes]:
    """Builds the files that `transformers` loads. config.json is last, so that a partial export is not a model."""
    weights = {**model.state_dict(), "tokens.weight": model.tokens.weight.detach()[: model.shape.vocab_size]}
    stored = {f"transformer.{_their_name(name)}": _transposed(name, each) for name, each in weights.items()}
    records: dict[str, Any] = {}
    if tokenizer:
        opened = as_tokenizer_json(tokenizer)
        records["tokenizer.json"] = json.loads(opened.to_str())
        records["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": model.shape.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "eos_token": opened.id_to_token(eos_id),
            "bos_token": opened.id_to_token(eos_id if bos_id is None else bos_id),
        }
    records["config.json"] = {
        "architectures": ["GPT2LMHeadModel"],
        **_FIXED,
        **{theirs: getattr(model.shape, ours) for ours, theirs in _SIZES.items()},
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        "bos_token_id": eos_id if bos_id is None else bos_id,
        "eos_token_id": eos_id,
    }
    texts = {name: json.dumps(record, indent=2).encode() for name, record in records.items()}
    return {"model.safetensors": safetensors.torch.save(stored, {"format": "pt"}), **texts}
