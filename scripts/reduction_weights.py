"""Show the weight that each loss reduction gives to short and to long completions.

python scripts/reduction_weights.py                      # a made-up update with skewed lengths
python scripts/reduction_weights.py runs/ab_token_mean   # the lengths that a run recorded
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch

from megatron_grpo.algorithm.reducer import Reducer
from megatron_grpo.config import load_config
from megatron_grpo.config.sections.training import Reduction

Update = list[list[int]]  # loss tokens of each completion of each group

QUARTERS = ("Shortest quarter", "Second", "Third", "Longest quarter")


def made_up_update() -> Update:
    """32 groups of 8, log-normal around 200 tokens and cut at 1,024. Prompts differ in how long their answers run."""
    rng = random.Random(0)
    centres = [rng.lognormvariate(5.3, 0.5) for _ in range(32)]
    return [[min(1024, 1 + int(centre * rng.lognormvariate(0, 0.7))) for _ in range(8)] for centre in centres]


def recorded_updates(run: Path, updates_per_step: int) -> Iterator[Update]:
    for path in sorted((run / "rollouts").glob("step-*.jsonl")):
        groups: dict[int, list[int]] = {}
        for record in map(json.loads, path.read_bytes().splitlines()):
            groups.setdefault(record["group"], []).append(sum(record["loss_mask"]))
        step, size = list(groups.values()), max(len(groups) // updates_per_step, 1)
        yield from (step[start : start + size] for start in range(0, len(step), size))


def table(updates: list[Update], max_new_tokens: int, micro_batch: int) -> str:
    lengths = torch.tensor([length for update in updates for group in update for length in group])
    order = lengths.argsort(stable=True)
    quarters = order[lengths[order] > 0].tensor_split(4)
    rows = [["Reduction", *QUARTERS], ["---"] * 5]
    rows.append(["(mean length)", *(f"{lengths[quarter].double().mean():.0f} tokens" for quarter in quarters)])
    for reduction in get_args(Reduction):
        reducer = Reducer(reduction, max_new_tokens, micro_batch)
        weights = torch.cat([completion_weights(reducer, update) for update in updates])
        shares = [weights[quarter].sum() / weights.sum() for quarter in quarters]
        boosts = [share * lengths.sum() / lengths[q].sum() for share, q in zip(shares, quarters, strict=True)]
        rows.append([f"`{reduction}`", *(f"{s:.1%} (×{b:.2f})" for s, b in zip(shares, boosts, strict=True))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def completion_weights(reducer: Reducer, update: Update) -> torch.Tensor:
    tokens = torch.tensor([length for group in update for length in group])
    group_of = torch.tensor([index for index, group in enumerate(update) for _ in group])
    return reducer.weigh(tokens, group_of, lambda counts: counts).token_weight * tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="a run's output_dir")
    run = parser.parse_args().run
    updates, max_new_tokens, micro_batch = [made_up_update()], 1024, 2
    if run:
        if not (run / "config.yaml").is_file() or not any((run / "rollouts").glob("step-*.jsonl")):
            parser.error(f"{run} has no config.yaml and rollouts/")
        config = load_config(run / "config.yaml")
        updates = list(recorded_updates(run, config.algorithm.updates_per_step))
        max_new_tokens, micro_batch = config.rollout.max_new_tokens, config.algorithm.baseline_micro_batch
    print("Share of the loss by completion length, and (×) the weight of one token against token_mean's:\n")
    print(table(updates, max_new_tokens, micro_batch))


if __name__ == "__main__":
    main()
