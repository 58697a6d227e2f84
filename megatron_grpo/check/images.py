"""The part of `check` that tries the data's images."""

from collections.abc import Iterator

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_files import size_of
from megatron_grpo.records import Prompt
from megatron_grpo.rollout.task import Task

_TRIED_ROWS = 200  # of each set, evenly spread


def try_images(task: Task) -> Iterator[str]:
    """Loading has read every header. This decodes some, as drawing their rows would."""
    for label, prompts in {"data.train": task.data.train, **task.data.eval}.items():
        if not prompts.has_images:
            continue
        rows = [prompt for prompt in prompts if prompt.images]
        tried = rows[:: -(-len(rows) // _TRIED_ROWS)]
        for prompt in tried:
            task.codec.with_read_images(prompt)
        counts = [count for prompt in rows for count in placeholders(task.codec, prompt)]
        yield (
            f"{label}: {len(rows):,} of {len(prompts):,} rows have images, {len(counts):,} in all, which take "
            f"{min(counts):,} to {max(counts):,} placeholders each. Those of {len(tried):,} rows were decoded."
        )


def describe_images(codec: Codec, prompt: Prompt) -> Iterator[str]:
    for number, (image, count) in enumerate(zip(prompt.images, placeholders(codec, prompt), strict=True), 1):
        width, height = size_of(image)
        yield f"Image {number} of {prompt.origin} is {width} x {height}, and takes {count:,} placeholders."


def placeholders(codec: Codec, prompt: Prompt) -> list[int]:
    return [sum(codec.image_processor.expansion_of_equal_length(size_of(each)).runs) for each in prompt.images]
