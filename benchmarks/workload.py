"""The jobs of the whole-process benchmarks, as both trainers see them."""

import asyncio
import base64
import json
import random
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    prompts: list[str]  # taken in order
    max_new_tokens: int = 64
    prompts_per_step: int = 4
    steps: int = 2
    model: str = MODEL
    max_turns: int | None = None  # with it, the model may call `multiply`, and `max_new_tokens` limits each turn
    at_defaults: bool = False  # on a GPU in bfloat16 if there is one, and with the default budget
    pictures: list[str] | None = None  # one for each prompt: a file's bytes in base64

    def rows(self) -> list[dict]:
        used = self.prompts[: self.steps * self.prompts_per_step]
        rows: list[dict] = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in used]
        for row, picture in zip(rows, self.pictures or (), strict=False):
            row["image"] = f"data:image/png;base64,{picture}"
        return rows


def gsm8k_questions(path: Path | None) -> list[str]:
    if path:
        return [json.loads(line)["question"] for line in path.read_text(encoding="utf-8").splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train")["question"])


def stories() -> Workload:
    """Short prompts that the model answers at length."""
    topics = ("the sea", "a dragon", "Rome", "a robot", "winter", "a lost dog", "the Moon", "a long war")
    return Workload([f"Write a long story about {topic}." for topic in topics], max_new_tokens=256)


def products() -> Workload:
    """Questions that the model answers by calling a tool."""
    draw = random.Random(0)
    pairs = [(draw.randrange(100, 1000), draw.randrange(100, 1000)) for _ in range(8)]
    prompts = [f"What is {a} * {b}? Reply with the number only." for a, b in pairs]
    return Workload(prompts, max_new_tokens=40, model="ibm-granite/granite-4.0-350m", max_turns=2)


def pictures(prompts_per_step: int = 2, steps: int = 2) -> Workload:
    """A distinct picture for each prompt, which the model describes at length."""
    from megatron_grpo.data.readers.shapes import circles

    files = [base64.b64encode(row["image"]).decode() for row in islice(circles(), prompts_per_step * steps)]
    return Workload(
        ["Describe the picture in detail."] * len(files), 24, prompts_per_step, steps, VISION_MODEL, pictures=files
    )


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


def varied_episode_reward(completions: list[list[dict]], **unused: object) -> list[float]:
    """A hash that includes the episode's place, because a whole group may say the same."""
    return [zlib.crc32(repr(each).encode()) / 2**32 for each in enumerate(completions)]


def varied_reward(completion_ids: list[list[int]], **unused: object) -> list[float]:
    """A hash, so that no advantage is 0 and no trainer can skip any work."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


async def sometimes_slow_reward(prompts: list[list[dict]], completion_ids: list[list[int]]) -> list[float]:
    await asyncio.sleep(5 if prompts[0][0]["content"].startswith("Slow") else 0)
    return varied_reward(completion_ids)
