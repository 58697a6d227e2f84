"""Score a made-up completion as training would score a sampled one, to try the rewards before step 1."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.records import Prompt, Score
from megatron_grpo.rewards.text import opens_thinking
from megatron_grpo.rewards.workers.calls import GroupInput
from megatron_grpo.rollout.task import Task


def score_text(
    task: Task,
    prompt: Prompt,
    text: str,
    group_size: int,
    environments: Mapping[str | None, bytes | None] | None = None,
) -> Score:
    """The score of `text` in a group of its copies, without an agent's own reward. `environments` are by source."""
    prompt = task.codec.with_read_images(prompt)
    environment = (environments or {}).get(prompt.source)
    rendered, has_agent = task.codec.render(prompt), prompt.source in task.agents
    text = "</think>\n" + text if opens_thinking(rendered) else text
    ids = [*task.codec.tokenizer.encode(text, add_special_tokens=False), min(task.codec.stop_ids)]
    group = GroupInput(
        replace(prompt, rendered=rendered),
        texts=[text] * group_size,
        completion_ids=[ids] * group_size,
        finish_reasons=["stop"] * group_size,
        messages=[[{"role": "assistant", "content": text}] for _ in range(group_size)] if has_agent else None,
        environments=[environment] * group_size if environment else None,
        conversation=task.conversation(prompt),
        state=task.scorer.length.state_after(0),
    )
    with closing(BackgroundLoop()) as loop:  # this thread may have a running loop, as in a notebook
        return loop.run(task.scorer.score_group(group))[0]
