"""The workload under TRL: python -m benchmarks.trl_run WORKLOAD.json OUTPUT_DIR"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
from transformers.image_utils import load_image
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

from benchmarks.workload import GROUP_SIZE, Workload, multiply, varied_episode_reward, varied_reward

MICRO_BATCH = 8
TOOL_RESULT_TOKENS = 64  # ample for a result and the template around it


class Clock(TrainerCallback):
    """The time at which each step begins, and at which the last one ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def main(job: Workload, output_dir: Path) -> None:
    sequences, on_gpu = job.prompts_per_step * GROUP_SIZE, job.at_defaults and torch.cuda.is_available()
    settings = GRPOConfig(
        output_dir=str(output_dir),
        max_steps=job.steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=sequences // MICRO_BATCH,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        beta=0.0,
        shuffle_dataset=False,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        **_limits(job),
    )
    rows = [row | {"image": load_image(row["image"])} if job.pictures else row for row in job.rows()]
    trainer = GRPOTrainer(job.model, args=settings, train_dataset=Dataset.from_list(rows), **_task(job))
    if job.pictures:  # as ours is frozen. The optimizer is yet to be built
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    trainer.add_callback(clock := Clock())
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "completions/mean_length" in entry]
    lines = (
        {"loss_tokens": round(step["completions/mean_length"] * sequences), "time/step": end - start}
        for step, (start, end) in zip(steps, pairwise(clock.times), strict=True)
    )
    (output_dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def _limits(job: Workload) -> dict[str, Any]:
    if not job.max_turns:
        return {"max_completion_length": job.max_new_tokens}
    # TRL's own limit is on the whole episode, tool results included. It is set so that only those on turns apply.
    return {
        "max_completion_length": job.max_turns * (job.max_new_tokens + TOOL_RESULT_TOKENS),
        "generation_kwargs": {"max_new_tokens": job.max_new_tokens},
        "max_tool_calling_iterations": job.max_turns - 1,
    }


def _task(job: Workload) -> dict[str, Any]:
    if job.pictures:
        processor = AutoProcessor.from_pretrained(job.model, padding_side="left", do_image_splitting=False)
        return {"reward_funcs": varied_reward, "processing_class": processor}
    if not job.max_turns:
        return {"reward_funcs": varied_reward}
    # TRL has no parser for Granite's replies. Its calls are as Qwen3's, between other control tokens.
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    fields = qwen3_template["fields"]
    tokenizer.response_template = qwen3_template | {
        "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
        "fields": fields | {"content": fields["content"] | {"close_pattern": r"<\|end_of_text\|>\s*"}},
    }
    return {"reward_funcs": varied_episode_reward, "tools": [multiply], "processing_class": tokenizer}


if __name__ == "__main__":
    main(Workload(**json.loads(Path(sys.argv[1]).read_text())), Path(sys.argv[2]))
