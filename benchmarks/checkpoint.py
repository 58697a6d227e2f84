"""How long a checkpoint holds training up, when it is written in the background and when it is waited for.

python -m benchmarks.checkpoint [--beside CHECKOUT] [--rounds N]

Each contender trains a random model of SmolLM2-135M's shape on recorded rollouts, and saves 1.6 GB several times.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import transformers
import yaml

EVERY, SAVES = 4, 2
STEPS = EVERY * (SAVES + 1)  # the last step's own save is always waited for, and is in no step's time
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__.splitlines()[0])
    parser.add_argument("--beside", type=Path, help="another checkout; by default, this one with background: false")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each contender; default: %(default)s")
    options = parser.parse_args()
    if options.beside and not (options.beside / "megatron_grpo").is_dir():
        parser.error(f"--beside: {options.beside} is not a checkout")
    here = Path(__file__).parents[1]
    baseline = (options.beside, []) if options.beside else (here, ["checkpoint.background=false"])
    contenders = {"baseline": baseline, "background": (here, [])}

    runs = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as scratch:  # /tmp may be in memory
        config = _write_inputs(Path(scratch).resolve())
        for _ in range(options.rounds):
            for name, (checkout, overrides) in contenders.items():
                runs[name].append(_train(checkout, config, overrides))

    print(f"| Seconds | first save | later saves | {EVERY} steps with a save |\n| --- | --- | --- | --- |")
    figures = {name: [statistics.median(column) for column in zip(*runs[name], strict=True)] for name in runs}
    figures["ratio"] = [ours / theirs for ours, theirs in zip(figures["background"], figures["baseline"], strict=True)]
    for name, row in figures.items():
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in row)} |")


def _write_inputs(folder: Path) -> Path:
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(folder / "model")
    draw = random.Random(0)
    records = (
        {
            "step": step,
            "group": 0,
            "prompt_ids": [1, 2, 3],
            "completion_ids": draw.choices(range(SHAPE["vocab_size"]), k=48),
            "reward": reward,
        }
        for step in range(1, STEPS + 1)
        for reward in (0, 1)
    )
    (folder / "rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = {
        "model": {"path": "model"},
        "rollout": {"replay_path": "rollouts.jsonl"},
        "train": {"steps": STEPS},
        "checkpoint": {"every": EVERY, "keep": 1},
    }
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config))
    return path


def _train(checkout: Path, config: Path, overrides: list[str]) -> tuple[float, float, float]:
    """The last figure also shows what a background write takes from training, with which it shares the cores."""
    with tempfile.TemporaryDirectory(dir=config.parent) as output:
        command = [sys.executable, "-m", "megatron_grpo", "train", str(config), f"output_dir={output}", *overrides]
        subprocess.run(command, cwd=config.parent, env=os.environ | {"PYTHONPATH": str(checkout.resolve())}, check=True)
        steps = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    first, *later = (step["time/checkpoint"] for step in steps if "time/checkpoint" in step)
    return first, statistics.mean(later), sum(step["time/step"] for step in steps[EVERY:]) / SAVES


if __name__ == "__main__":
    main()
