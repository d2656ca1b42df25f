"""An ablation's page: the verdicts, each arm's figures, and the curves."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from quintain.explore.report import charts, template


def render(results: dict[str, Any], metrics: list[list[dict[str, Any]]]) -> str:
    """`metrics` has the lines of each run in `results`."""
    arms, runs = list(results["arms"]), results["runs"]
    curves = []
    for title, key in (("Loss on the held-out set", "val_loss"), ("Training loss, on each arm's own data", "loss")):
        values = defaultdict(list)
        for run, lines in zip(runs, metrics, strict=True):
            for line in (line for line in lines if key in line):
                values[run["arm"], line["step"]].append(line[key])
        means = [{"step": step, f"arm {arm}": fmean(each)} for (arm, step), each in values.items()]
        curves.append(charts.curve(title, means, {f"arm {arm}": arm for arm in arms}))
    figures = [
        {"set": name, "arm": arm, "bits": [each["bits_per_byte"] for each in own]}
        | {key: fmean(each[key] for each in own) if key in own[0] else None for key in ("acc", "acc_norm")}
        for name in runs[0]["sets"]
        for arm in arms
        for own in [[run["sets"][name] for run in runs if run["arm"] == arm]]
    ]
    hues = {arm: (215 + 137 * at) % 360 for at, arm in enumerate(arms)}
    return template.fill(__package__, {**results, "curves": filter(None, curves), "figures": figures, "hues": hues})
