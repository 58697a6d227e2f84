"""From a demonstration to the rows that an agent would have given, had the model sampled each of its replies."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile

from megatron_grpo.agents.conversation.context import SHORT
from megatron_grpo.agents.conversation.fitting import fit_reply, fit_roles
from megatron_grpo.agents.conversation.history import History, tool_message
from megatron_grpo.agents.conversation.transcript import Chain, add_call, to_rows
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.parsing.arguments import read_json
from megatron_grpo.chat.template import REASONING_FIELDS, reasoning_of
from megatron_grpo.chat.tools import Tool, function_of, tools_to_show
from megatron_grpo.errors import InputError
from megatron_grpo.records import Completion, Message, Prompt, Row

_QUESTION = {"role": "user", "content": "zzq"}
# A sample has no opening tag if its prompt had it.
_THOUGHT = re.compile(r"(?:\s*<think>)?(.*?)</think>\s*", re.DOTALL)
# What a template writes for a reply before the model's turn: an open think block, or an empty one.
_SCAFFOLD = re.compile(r"((?:<think>|<\|channel>thought)\s*)?(?:(?:</think>|<channel\|>)\s*)?\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_THINK, _CHANNEL = ("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>")  # the second is Gemma 4's
_SEAM = 32  # characters on which the tokens that follow a text may depend

_Call = tuple[list[int], list[int]]  # the ids of a prompt, and of its reply
_Turn = tuple[str, str]  # their texts


class Demonstrator:
    """Only one thread at a time may use it."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._history = codec, History(codec)
        self._encode = self._history.escaper.encode
        stops = filter(None, (codec.spell([token]) for token in codec.silent_stops or codec.stop_ids))
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")
        self._eos = codec.tokenizer.eos_token or codec.spell([min(codec.stop_ids)])

    def rows(self, prompt: Prompt) -> tuple[Row, ...]:
        prompt = self._codec.with_read_images(prompt)
        rows = to_rows(self._chains(prompt), self._codec, self._codec.album(prompt.images), ran_out=False, rewards={})
        return tuple(replace(row, values={}, weight_version=None) for row in rows)  # nothing sampled them

    def longest_row(self, prompt: Prompt) -> list[int]:
        return self._codec.album(prompt.images).ids(max((chain.ids for chain in self._chains(prompt)), key=len))

    def _chains(self, prompt: Prompt) -> list[Chain]:
        chains: list[Chain] = []
        try:
            whole = self._codec.with_demonstration(prompt)
            calls = self._continue_text(prompt, whole) if isinstance(whole, str) else self._converse(prompt, whole)
            for number, (context, reply) in enumerate(calls):
                add_call(chains, number, context, Completion(reply, [0.0] * len(reply), "stop", [0] * len(reply)))
        except ValueError as error:
            raise InputError(f"{prompt.origin}: {error}") from error
        if not chains:
            raise InputError(f"{prompt.origin}: no assistant message here is one that the model could be taught")
        return chains

    def _continue_text(self, prompt: Prompt, whole: str) -> Iterator[_Call]:
        completion = whole[len(prompt.content) :]
        ending = "" if completion.endswith(self._eos) else self._eos
        yield self._codec.encode(prompt), self._following(str(prompt.content), completion + ending)

    def _converse(self, prompt: Prompt, given: list[Message]) -> Iterator[_Call]:
        """A call's context has the ids of the one before, for as long as the template leaves its text as it was."""
        assert prompt.demonstration
        history, tools = self._history, tools_to_show(self._codec.tools_for(prompt), given)
        if not self._codec.tokenizer.chat_template:
            raise ValueError("the model's tokenizer has no chat template; give the prompt and completion as text")
        if tools and not history.shows_tools:
            raise ValueError(
                "the chat template leaves the tools out; describe them in a message, or set data.tools_key=null"
            )
        messages, tools = list(self._fitted(given)), history.escaper.tools(tools)
        completion, covers_prompt = prompt.demonstration
        first = 1 if covers_prompt else len(messages) - (1 if isinstance(completion, str) else len(completion))
        taught = [index for index in range(first, len(messages)) if _is_taught(messages[index])]
        text, ids, encode = "", list[int](), partial(history.encode, self._codec.album(prompt.images))
        for opening, reply in self._turns(messages, taught, tools):
            if text and opening.startswith(text):
                ids = ids + encode(opening[len(text) :], False)
            else:
                ids = encode(opening, True)
                ids = ids[1:] if ids[:2] == [history.bos] * 2 else ids
            yield ids, (reply_ids := self._following(opening, reply))
            text, ids = opening + reply, ids + reply_ids

    def _turns(self, messages: list[Message], taught: list[int], tools: list[Tool] | None) -> Iterable[_Turn]:
        lead = [*takewhile(lambda each: each["role"] in ("system", "developer"), messages), _QUESTION]

        def turn(index: int, opening: str) -> _Turn:
            reply = self._reply(lead, messages[index], tools, opening)
            _require_content(messages[index], reply)
            return opening, reply

        def appended() -> list[_Turn] | None:
            """Each round is rendered alone, in linear time. None unless that adds up to what the whole gives."""
            turns, usual = [turn(taught[0], write(messages[: taught[0]]))], write(lead)
            for previous, index in pairwise(taught):
                opening, reply = turns[-1]
                if not (alone := write([*lead, *messages[previous:index]])).startswith(usual + reply):
                    return None
                turns.append(turn(index, opening + alone[len(usual) :]))
            return turns if turns[-1][0] == write(messages[: taught[-1]]) else None

        write = partial(self._history.write, tools=tools)
        with suppress(ValueError):  # the whole decides
            if len(taught) > SHORT and (turns := appended()):
                return turns
        return (turn(index, write(messages[:index])) for index in taught)

    def _fitted(self, given: list[Message]) -> Iterator[Message]:
        follows_reply = False
        for message in fit_roles(given, self._history):
            if message["role"] == "assistant":
                message = fit_reply(_with_read_arguments({"content": ""} | message), self._history)
            yield self._history.escaper.message(message, follows_reply)
            follows_reply |= message["role"] == "assistant"

    def _reply(self, lead: list[Message], message: Message, tools: list[Tool] | None, opening: str) -> str:
        """The text that follows `opening`, through a stop token.

        It is rendered after a short conversation, as some templates show the last question differently once it has
        an answer.
        """
        block = _THOUGHT.match(message["content"])
        thought, scaffold = (reasoning_of(message) or (block[1] if block else "")).strip(), _scaffold(opening)
        is_closed = scaffold.rstrip().endswith(("</think>", "<channel|>"))
        if thought and is_closed:
            raise ValueError(
                "an assistant message has thinking, but the chat template closes the think block before the model's "
                "turn; turn thinking on in data.chat_template_kwargs, or remove it"
            )
        answer = {key: each for key, each in message.items() if key not in REASONING_FIELDS}
        answer["content"] = message["content"][block.end() if block else 0 :]
        usual = self._history.write(lead, tools)
        before, is_open = usual.removesuffix(_scaffold(usual)), bool(scaffold) and not is_closed
        for form in (message, answer | dict.fromkeys(REASONING_FIELDS, thought)) if block else (message,):
            reply = (whole := self._history.write([*lead, form], tools, False)).removeprefix(before + scaffold)
            thinks_twice = (is_open and "<think>" in reply[:_SEAM]) or (
                block and reply.count("</think>") > str(message).count("</think>")
            )
            if reply != whole and thought in reply and not thinks_twice:
                return self._through_stop(reply, [*lead, form], tools)
        # The template shows a finished reply otherwise than the model writes it, as DeepSeek's drops its thinking.
        source = self._codec.template.source(tools)
        if thought and not block and "think>" not in source and "<channel|>" not in source:
            raise ValueError("the chat template leaves an assistant message's reasoning out; write it into the content")
        if not (whole := self._history.write([*lead, answer], tools, False)).startswith(before):
            raise ValueError("the chat template does not begin an assistant message with its generation prompt")
        start, end = _CHANNEL if "<channel|>" in source else _THINK
        thinking = ("" if is_open else start) + thought + end if thought or is_open else ""
        return thinking + self._through_stop(_EMPTY_THOUGHT.sub("", whole[len(before) :]), [*lead, answer], tools)

    def _through_stop(self, reply: str, conversation: list[Message], tools: list[Tool] | None) -> str:
        if stop := self._stop.search(reply):
            return reply[: stop.end()]
        # GLM's stop token opens the next message.
        after = [tool_message({"id": ""} | call, ".") for call in conversation[-1].get("tool_calls", ())] or [_QUESTION]
        rest = self._history.write([*conversation, *after], tools).partition(_QUESTION["content"])[2]
        if stop := self._stop.search(rest):
            return reply + stop[0]
        warning = f"the chat template ends a reply with no token that stops the model, so {self._eos} is added."
        self._codec.warnings.setdefault("stop token", warning)
        return reply.rstrip() + self._eos

    def _following(self, before: str, text: str) -> list[int]:
        """The ids that the text has in the whole, unless a token there spans the seam."""
        head, joined = (self._encode(before[-_SEAM:] + each, True) for each in ("", text))
        return joined[len(head) :] if joined[: len(head)] == head else self._encode(text, False)


def _is_taught(message: Message) -> bool:
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1, not {weight!r:.40}")
    return message["role"] == "assistant" and weight == 1


def _require_content(message: Message, reply: str) -> None:
    """Templates trim it, and `_reply` has seen to its thinking."""
    block = _THOUGHT.match(message["content"])
    answer = message["content"][block.end() if block else 0 :]
    if "".join(answer.split()) not in "".join(reply.split()):
        place = "beside its tool call" if "tool_calls" in message else "in whole or in part"
        raise ValueError(f"the chat template leaves an assistant message's text out {place}: {answer!r:.60}")


def _scaffold(opening: str) -> str:
    match = _SCAFFOLD.search(opening[-_SEAM:])
    return match[0] if match else ""


def _with_read_arguments(message: Message) -> Message:
    """OpenAI's data has them as JSON text, which a template would quote again."""
    if message.get("function_call"):
        raise ValueError("chat templates leave a message's function_call out; give it under tool_calls")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) and "name" in function_of(call) for call in calls):
        raise ValueError(f"tool_calls must be a list of objects that name a function, not {calls!r:.80}")
    read = []
    for call in calls:
        function: Message = {"arguments": {}} | function_of(call)
        if isinstance(function["arguments"], str):
            with suppress(ValueError):
                function["arguments"] = read_json(function["arguments"])
        read.append({"type": "function", **({"id": call["id"]} if "id" in call else {}), "function": function})
    rest = {key: each for key, each in message.items() if key != "tool_calls"}
    return rest | {"tool_calls": read} if read else rest
