"""The built-in `judge`: a model behind a URL reads each completion, and its reply gives the score."""

import asyncio
import json
import re
import string
from typing import Any

from megatron_grpo.chat.control_tokens import defused
from megatron_grpo.chat.image_files import is_picture
from megatron_grpo.chat.image_parts import joined, openai_part, read_parts, with_parts
from megatron_grpo.config.sections.rewards import JudgeSettings
from megatron_grpo.records import Message
from megatron_grpo.rewards.judge.client import JudgeClient
from megatron_grpo.rewards.judge.score import ScoreReader
from megatron_grpo.rewards.workers.calls import Requirement, RunContext
from megatron_grpo.usercode.failures import MisuseError

Text = str | list[Message]

# What a server's tokenizer could take for a control token, and so for the end of our message.
_CONTROL_TOKEN = re.compile(
    r"<[|｜][^<>\s]{1,60}>|<[^<>\s]{1,60}[|｜]>|</?(?:s|bos|eos|seed:\w+)>|<(?:start|end)_of_turn>|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+|AVAILABLE_TOOLS|gMASK)\]"
)


class Judge:
    def __init__(self, settings: JudgeSettings, context: RunContext) -> None:
        self._settings = settings
        self._client = JudgeClient(settings, max(1, settings.max_requests // context.sharers))
        self._parts = [(text, name) for text, name, _, _ in string.Formatter().parse(settings.prompt)]
        self._reader = ScoreReader(settings)
        self.requirements = tuple(
            Requirement(frozenset([name]), f"the judge's prompt names {{{name}}}, which is no column of the data")
            for name in settings.columns
        )

    async def __call__(self, /, prompts: list[Text], completions: list[Text], **columns: Any) -> list[dict[str, Any]]:
        """Equal completions are judged once, so they get equal scores."""
        row = {name.lower(): values[0] for name, values in columns.items() if isinstance(values, list)}
        row["prompt"] = prompts[0]
        names = {name.lower(): name for _, name in self._parts if name and name.lower() != "completion"}
        shown = {key: _shown(name, row.get(key)) for key, name in names.items()}  # once, as a picture is slow to encode
        texts = list(map(_as_text, completions))
        judging = {text: self._judge(self._question(shown, text), text) for text in dict.fromkeys(texts)}
        results = dict(zip(judging, await asyncio.gather(*judging.values()), strict=True))
        return [results[text] for text in texts]

    def _question(self, shown: dict[str, Message], completion: str) -> Message:
        """Fill the template in one pass, so that braces in a value are never read as the template's."""
        shown, pieces = shown | {"completion": _shown("completion", completion)}, []
        for text, name in self._parts:
            pieces.append({"content": text + "{}" if name == "" else text})  # as in \boxed{}
            if name:
                pieces.append(shown[name.lower()])
        return {"role": "user", **joined(pieces)}

    async def _judge(self, question: Message, completion: str) -> dict[str, Any]:
        system = [{"role": "system", "content": text} for text in [self._settings.system_prompt] if text]
        reply = None
        try:
            reply = await self._client.ask([*system, with_parts(question, openai_part)])
            return {"score": self._reader.read(reply, completion), "reply": reply}
        except MisuseError as error:
            return {"score": error, "reply": reply}


def _shown(name: str, value: Any) -> Message:
    """The content that takes the place of `{name}`, with its images."""
    if value is None:
        raise MisuseError(f"the judge's prompt names {{{name}}}, and this row has no value for it")
    pictures = value if isinstance(value, list) else [value]
    if pictures and all(map(is_picture, pictures)):
        return read_parts(pictures)
    written = _as_text(value)
    return {"content": defused(written, dict.fromkeys(_CONTROL_TOKEN.findall(written)))}


def _as_text(value: Any) -> str:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value)):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(value) == 1:
        return _content(value[0])
    return "\n\n".join(f"{message['role']}: {_content(message)}" for message in value)


def _content(message: Message) -> str:
    calls = [_as_text(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message.get("content"), *calls]))
