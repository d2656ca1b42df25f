"""Muon beside AdamW, GPT-2 124M on a CPU, and OpenAI's weights on LAMBADA. This takes about half an hour."""

import json
from pathlib import Path

from benchmarks.measure import against, figure, quintain

SMALL = ["--layers", 4, "--heads", 4, "--width", 64, "--seq-len", 64, "--batch-size", 8, "--steps", 300]
RATES = (3e-3, 1e-2)


def metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def run(corpus: Path, scratch: Path) -> None:
    quintain("ingest", table := scratch / "corpus.lance", corpus, "--workers", 0)
    quintain("tokenize", table, "--workers", 0)

    best = {}
    for optimizer in ("adamw", "muon"):
        losses = []
        for rate in RATES:
            flags = [*SMALL, "--optimizer", optimizer, "--learning-rate", rate, "--workers", 0]
            quintain("train", table, "--out", out := scratch / f"{optimizer}-{rate}", *flags)
            losses.append(metrics(out)[-1]["val_loss"])
        figure(f"{optimizer}: validation loss at rates {RATES}", ", ".join(f"{loss:.3f}" for loss in losses))
        best[optimizer] = min(losses)
    against("AdamW's best less Muon's", best["adamw"] - best["muon"], "", least=0)

    flags = ["--model", "gpt2", "--batch-size", 2, "--steps", 6, "--validation", 0, "--compile", "--workers", 0]
    quintain("train", table, "--out", scratch / "gpt2", *flags)
    lines = metrics(scratch / "gpt2")
    figure("GPT-2 124M, compiled: loss over 6 steps of 2 blocks", f"{lines[0]['loss']:.2f} to {lines[-1]['loss']:.2f}")
    figure("its last step", f"{lines[-1]['tokens_per_second']:.0f} tokens/s")

    passages = corpus.with_name("evals") / "lambada_openai_test.jsonl.gz"
    score = json.loads(quintain("eval", "gpt2", "--lambada", passages, "--json").output.splitlines()[-1])["lambada"]
    figure("OpenAI's GPT-2 on LAMBADA: accuracy, perplexity", f"{score['accuracy']:.2%}, {score['perplexity']:.2f}")
    against("from lm-evaluation-harness's 32.56%", abs(100 * score["accuracy"] - 32.56), " points", most=0.3)
