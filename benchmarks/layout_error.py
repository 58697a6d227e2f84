"""Gradient error against layout, for `token_mean` and for the naive mean of micro-batch means.

Run from the checkout: python -m benchmarks.layout_error [FIGURE]
"""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt

from tests.support import oracle
from tests.support.layouts import collect, credited_records, on_layout
from tests.support.recorded import replay_config, skewed_records
from tests.support.tiny import save_tiny_model

RECORDS = skewed_records(groups=8)
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "one micro-batch": ({}, 4096),
    "64-token micro-batches": ({}, 64),
    "a sequence at a time": ({}, 1),
    "DP 2": ({"data": 2}, 4096),
    "DP 3": ({"data": 3}, 4096),
    "TP 2 × PP 2, 64 tokens": ({"tensor": 2, "pipeline": 2}, 64),
    "CP 2 × DP 2, 64 tokens": ({"context": 2, "data": 2}, 64),
    "TP 2 × PP 2 × CP 2, 32 tokens": ({"tensor": 2, "pipeline": 2, "context": 2, "sequence": True}, 32),
}


def both_gradients(build: Callable[[dict], Any], config: dict) -> list[dict]:
    learner = build(config)
    (part,) = learner.prepare(credited_records(learner, RECORDS))
    learner.backward(part)
    ours = collect(learner.policy.gradients([0], 1 << 20))
    for tokens in part.tokens:  # what gradient accumulation followed by DDP's average computes
        tokens.weights.fill_(1 / (max(1, len(tokens.weights)) * len(part.tokens) * learner.policy.ranks.layout.data))
    learner.backward(part)
    return [ours, collect(learner.policy.gradients([0], 1 << 20))]


def measure() -> dict[str, list[float]]:
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, "qwen3")
        ((_, exact),) = oracle.train_step(oracle.load(folder), None, RECORDS, {})
        for name, (parallel, budget) in CASES.items():
            config = replay_config(folder, parallel=parallel, train={"micro_batch_tokens": budget})
            errors[name] = [oracle.worst_error(each, exact)[0] for each in on_layout(config, both_gradients, config)[0]]
            print(f"{name:<32}token_mean {errors[name][0]:.1e}   mean of means {errors[name][1]:.1e}")
    return errors


def draw(errors: dict[str, list[float]], path: str) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    ours, naive = zip(*errors.values(), strict=True)
    axes.scatter(naive, list(errors), label="mean of micro-batch means", marker="X", s=70, color="#d55e00", zorder=2)
    axes.scatter(ours, list(errors), label="token_mean", s=30, color="#0072b2", zorder=3)
    axes.set(xscale="log", xlim=(1e-7, 10), xlabel="worst parameter's relative gradient error, against float64")
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(measure(), sys.argv[1] if len(sys.argv) > 1 else "docs/layout-error.png")
