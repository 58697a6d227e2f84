"""The part of `check` that tries the agent and the chat template, with a stand-in for the model."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from megatron_grpo.agents.agent import Agent
from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError, Dialogue
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.tools import function_of
from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.errors import InputError
from megatron_grpo.records import AGENT, Attempt, Completion, Message, Occasion, Prompt, Request, Sampling
from megatron_grpo.rewards.text import opens_thinking

_REPLY = "I do not know."
_QUESTION = {"role": "user", "content": "What is it?"}
_RESULT = {"role": "tool", "name": "look", "tool_call_id": "000000000", "content": "42"}


@dataclass(frozen=True)
class AgentTrial:
    attempt: Attempt  # of at least one call
    lines: list[str]
    warnings: list[str]


def try_agent(agent: Agent, prompt: Prompt, rollout: RolloutConfig) -> AgentTrial:
    """A failure before the first call is an error. A later one may be due to the useless replies."""
    codec = agent.chat.codec
    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, codec.stop_ids)
    ids, images = codec.encode_with_images(prompt := codec.with_read_images(prompt))
    opening = Request(prompt.origin, ids, sampling, 0, images)
    with closing(BackgroundLoop()) as loop:
        say = partial(_say, codec, _REPLY, codec.tokenizer.eos_token_id or min(codec.stop_ids))
        attempt, *others = loop.run(agent.run(prompt, opening, say, Occasion()))
        template = loop.run(_describe_template(Chat(codec, 2, sys.maxsize), opening))
    failure = attempt.failures.get(AGENT) or (attempt.reward if isinstance(attempt.reward, str) else None)
    message = f"{prompt.origin}: the agent failed: {failure}"
    if not attempt.rows:
        raise InputError(message)
    lines = [*_describe_agent(agent, prompt), *map(_describe_role, (attempt, *others)), *template]
    return AgentTrial(attempt, lines, [message] if failure else [])


def _describe_agent(agent: Agent, prompt: Prompt) -> Iterator[str]:
    for tool in map(function_of, agent.chat.codec.tools_for(prompt) or ()):
        yield f"Tool: {json.dumps(tool, ensure_ascii=False):.300}"
    yield f"An episode may have {agent.chat.max_turns:,} call(s), and a context of {agent.chat.max_tokens:,} tokens."


def _describe_role(attempt: Attempt) -> str:
    assert attempt.counts
    subject, reward = f"the role {attempt.role}" if attempt.role else "it", ""
    if isinstance(attempt.reward, float):
        reward = f", and the agent's own reward is {attempt.reward:g}"
    elif attempt.role:
        reward = ", and no reward, so it is not trained on"
    size = f"{attempt.counts.turns} call(s) in {len(attempt.rows)} row(s)"
    return f"If the model always says {_REPLY!r}, {subject} has {size}{reward}."


async def _describe_template(chat: Chat, opening: Request) -> list[str]:
    keeps = "the chat template keeps earlier turns as they were sampled, so they share a row."
    rewrites = "the chat template rewrites earlier turns, so the next starts a new row."
    followers = {"a user's message": _QUESTION} | ({"a tool's result": _RESULT} if chat.history.shows_results else {})
    thinks = "think>" in chat.codec.template.source(None)
    lines = []
    for name, follower in followers.items():
        try:
            # GLM ends a reply with the token that opens the next message.
            rows = min([await _rows(chat, opening, follower, thinks, stop) for stop in chat.codec.stop_ids])
        except ConversationError:  # it takes no result without a call
            continue
        lines.append(f"After {name}, {keeps if rows == 1 else rewrites}")
    return lines


async def _rows(chat: Chat, opening: Request, follower: Message, thinks: bool, stop: int) -> int:
    opened = chat.codec.template.write([_QUESTION], None)
    thought = "<think>\nHmm.\n</think>\n\n" if thinks and "think>" not in opened[-32:] else ""
    dialogue = Dialogue(chat, opening, partial(_say, chat.codec, thought + _REPLY, stop))
    (turn,) = await dialogue.call([_QUESTION], None, callable_tools=None)
    await dialogue.call([_QUESTION, turn.message, follower], None, callable_tools=None)
    return len(dialogue.attempt().rows)


async def _say(codec: Codec, text: str, stop: int, request: Request) -> Completion:
    if opens_thinking(codec.spell(request.prompt_ids[-16:])):
        text = "Hmm.\n</think>\n\n" + text
    ids = [*codec.tokenizer.encode(text, add_special_tokens=False), stop]
    return Completion(ids, [0.0] * len(ids), "stop", [0] * len(ids))
