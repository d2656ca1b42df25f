"""Any stored tokenizer as a Hugging Face one."""

import base64
import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from quintain.columns.tokens.tokenizer import BYTE_SPELLINGS, Tokenizer


def as_tokenizer_json(tokenizer: Tokenizer) -> Any:
    if tokenizer.library == "tokenizers":
        return tokenizers.Tokenizer.from_str(tokenizer.definition)
    parts = json.loads(tokenizer.definition)
    words = parts["ranks"].split()
    spelt = (base64.b64decode(word).decode("latin-1").translate(BYTE_SPELLINGS) for word in words[::2])
    ranks = dict(zip(spelt, map(int, words[1::2]), strict=True))
    # tiktoken joins any two neighbours that make a token, the lowest token first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    made = tokenizers.Tokenizer(models.BPE(ranks | parts["special_tokens"], merges, ignore_merges=True))
    # Oniguruma reads "{1,3}+" as a repeat of a repeat, and "$" as the end of any line.
    pattern = tokenizers.Regex(parts["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z"))
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(list(parts["special_tokens"]))
    return made
