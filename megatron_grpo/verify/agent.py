"""Episodes through the real tokenizer and chat template, of an agent that goes on and then rewrites its history."""

from dataclasses import replace
from pathlib import Path

import torch

from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError, Dialogue
from megatron_grpo.agents.limits import LimitError
from megatron_grpo.chat.codec import Codec
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.engines.base import SampleError, Sampler
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.records import LOGPROBS, ROUTING, Completion, Message, Request, Row, Sampling
from megatron_grpo.verify.findings import Finding
from megatron_grpo.verify.plain.model import PlainModel, Trace
from megatron_grpo.verify.plain.update import completion_logprobs

MAX_TOKENS = 1024
_QUESTION, _MORE, _SUMMARY = ({"role": "user", "content": text} for text in ("Why?", "Go on.", "In short?"))

Conversation = tuple[tuple[Row, ...], list[int]]  # its rows, and the ids that the engine sampled


def converse(
    engine: Sampler, folder: Path, data: DataConfig, vocab_size: int, sampling: Sampling
) -> list[Conversation]:
    """`folder` has the real tokenizer. Its ids wrap around at `vocab_size`, for a shrunken model."""
    codec = Codec(folder, data)
    if not codec.tokenizer.chat_template:
        raise InputError(f"an agent needs a chat template, and the tokenizer in {folder} has none")
    chat = Chat(codec, max_turns=3, max_tokens=MAX_TOKENS)
    return engine.loop.run(together(_converse(engine, chat, vocab_size, sampling, seed) for seed in range(3)))


def check_conversations(
    conversations: list[Conversation], plain: PlainModel, temperature: float, limit: float
) -> list[Finding]:
    rows = [row for conversation_rows, _ in conversations for row in conversation_rows]
    trained = [token for row in rows for token in row.completion_ids[row.loss_mask].tolist()]
    sampled = [token for _, ids in conversations for token in ids]
    traces = [Trace.of(row.prompt_ids, row.completion_ids, row.inputs.get(ROUTING)) for row in rows]
    expected = completion_logprobs(plain, traces, [len(row.prompt_ids) for row in rows], temperature)
    mask = torch.cat([torch.from_numpy(row.loss_mask) for row in rows])
    gaps = expected - torch.cat([torch.tensor(row.values[LOGPROBS]) for row in rows])
    note = f"{len(sampled)} sampled in {len(rows)} rows"
    return [
        Finding("agent loss tokens", float(trained != sampled), 0.0, note),
        Finding("agent log-probs", gaps[mask].abs().mean().item(), limit, "in the rows as trained"),
    ]


async def _converse(engine: Sampler, chat: Chat, vocab_size: int, sampling: Sampling, seed: int) -> Conversation:
    sampled: list[int] = []

    async def sample(request: Request) -> Completion:
        ids = [token % vocab_size for token in request.prompt_ids]
        completion = await engine.sample(replace(request, prompt_ids=ids))
        sampled.extend(completion.ids)
        return completion

    async def ask(*messages: Message) -> Message:
        (turn,) = await dialogue.call(messages, None, callable_tools=None)
        return turn.message

    dialogue = Dialogue(chat, Request(f"verify dialogue {seed}", [], sampling, seed), sample)
    try:
        first = await ask(_QUESTION)
        second = await ask(_QUESTION, first, _MORE)
        await ask(_SUMMARY, second, _MORE)
    except SampleError as error:
        raise RunError(str(error)) from error
    except (ConversationError, LimitError) as error:
        raise InputError(f"agent: {error}") from None
    rows = (
        replace(row, prompt_ids=row.prompt_ids % vocab_size, completion_ids=row.completion_ids % vocab_size)
        for row in dialogue.attempt().rows
    )
    return tuple(rows), sampled
