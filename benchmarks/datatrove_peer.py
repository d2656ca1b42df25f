"""Prints the seconds that datatrove's four filters take over a JSON list of texts. It runs in a venv of its own."""

import json
import sys
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline import filters

rules = [
    filters.GopherQualityFilter(),
    filters.GopherRepetitionFilter(),
    filters.FineWebQualityFilter(),
    filters.C4QualityFilter(filter_no_terminal_punct=False),
]


def judge(texts: list[str]) -> float:
    began = time.perf_counter()
    for text in texts:
        for rule in rules:
            rule.filter(Document(text, "0"))
    return time.perf_counter() - began


texts = json.loads(Path(sys.argv[1]).read_text())
judge(texts[:5])  # loads spaCy
print(judge(texts))
