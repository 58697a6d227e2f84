"""SFT on chats under one long system prompt, beside TRL: python -m benchmarks.sft CHATS.jsonl OUTPUT_DIR runs TRL's."""

import json
import random
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.workload import MODEL

SYSTEM_TOKENS, ROWS_PER_STEP, STEPS = 500, 16, 2
TRL_MICRO_BATCH = 1  # faster and smaller than 2, as it has no padding


def chats(questions: list[str]) -> list[dict[str, Any]]:
    """Two to four rounds each. GSM8K's questions stand in for both sides' messages, and for the instructions."""
    from transformers import AutoTokenizer

    tokenizer, draw, texts = AutoTokenizer.from_pretrained(MODEL), random.Random(0), iter(questions[100:])
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(" ".join(questions[:20]))[:SYSTEM_TOKENS])}
    sides = (("user", "assistant") * draw.randint(2, 4) for _ in range(ROWS_PER_STEP * STEPS))
    return [{"messages": [system, *({"role": role, "content": next(texts)} for role in roles)]} for roles in sides]


def settings(path: Path, micro_batch_tokens: int | str) -> dict[str, Any]:
    return {
        "output_dir": "run",
        "model": {"path": MODEL, "dtype": "float32"},
        "data": {"train": str(path), "shuffle": False},
        "algorithm": {"objective": "sft"},
        "rollout": {"prompts_per_step": ROWS_PER_STEP},
        "train": {"steps": STEPS, "micro_batch_tokens": micro_batch_tokens},
        "optimizer": {"lr": 1e-5},
        "checkpoint": {"every": None},
    }


def _train_with_trl(path: Path, output_dir: Path) -> Iterator[dict[str, Any]]:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from benchmarks.trl_run import Clock

    arguments = SFTConfig(
        output_dir=str(output_dir),
        max_steps=STEPS,
        per_device_train_batch_size=TRL_MICRO_BATCH,
        gradient_accumulation_steps=ROWS_PER_STEP // TRL_MICRO_BATCH,
        assistant_only_loss=True,
        max_length=None,
        train_sampling_strategy="sequential",
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])
    trainer = SFTTrainer(MODEL, args=arguments, train_dataset=rows, callbacks=[clock := Clock()])
    trainer.train()
    trainer.save_model()  # as our run does
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for step, (loss, (start, end)) in enumerate(zip(losses, pairwise(clock.times), strict=True)):
        labels = trainer.train_dataset[step * ROWS_PER_STEP : (step + 1) * ROWS_PER_STEP]["labels"]
        yield {
            "loss": loss,
            "loss_tokens": sum(each != -100 for row in labels for each in row),
            "time/step": end - start,
        }


if __name__ == "__main__":
    lines = [json.dumps(line) + "\n" for line in _train_with_trl(*map(Path, sys.argv[1:3]))]
    Path(sys.argv[2], "metrics.jsonl").write_text("".join(lines))
