"""Apply the model's chat template, and make sure that it shows the model all that it was given."""

import copy
import difflib
import json
import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from megatron_grpo.chat.album import tag_of
from megatron_grpo.chat.image_parts import IMAGES, converted, images_in, with_images, with_parts
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.chat.tools import Tool, filled_in, tools_to_show, with_results_in_order
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.records import Message, Prompt, UnreadImage, as_messages

NO_VISION = "the model has no vision tower, and so cannot see images"
_HIDDEN_MARK = "\ufdd3"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_END_OF_THOUGHT = re.compile(r"(?<=\S)(?<!think[>\]])(?=\s*+[<\[]/[\w:]*think[>\]])", re.IGNORECASE)
_PLAIN_CHAT = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
# transformers passes a template only plain data, so the function is replaced from inside the template.
_MACRO = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}"
    "{% set text = namespace(value=piece) %}"
    "{% for code, value in CODES %}{% set text.value = text.value.replace(code, value) %}{% endfor %}"
    "{{ text.value }}{{ '' if loop.last else '%' }}"
    "{% endfor %}{% endmacro %}\n"
)
_THINKING = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*)([>\]])", re.IGNORECASE)


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, config: DataConfig, now: datetime, processor: ImageProcessor | None = None
    ) -> None:
        """Only a model that sees images has a `processor`."""
        self._tokenizer, self._config, self._now, self._processor = tokenizer, config, now, processor
        self._sources: dict[tuple[bool, bool], str] = {}  # a model may have other templates, for tools and for images
        self._only_parts: dict[str, bool] = {}  # by source
        self._checked: set[tuple[Any, ...]] = set()  # the shapes of conversation that are known to be shown whole
        self.warnings: dict[str, str] = {}  # by subject

    def messages(self, content: str | list[Message], images: Sequence[Image | UnreadImage] = ()) -> list[Message]:
        """The prompt as messages. They get `data.system_prompt`, unless they have a system message."""
        messages = with_results_in_order(with_images(as_messages(content), images))
        if self._config.system_prompt is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._config.system_prompt}, *messages]
        return messages

    def render(self, prompt: Prompt, tools: list[Tool] | None) -> str:
        """The text that the model continues, with an `Album`'s tag for each image."""
        messages = self.messages(prompt.content, prompt.images)
        variables = self._variables(tools_to_show(tools, messages))
        try:
            text = self._apply(messages, variables)
            if (shape := (*variables, *map(_shape, messages))) not in self._checked:
                self._check_variables(messages, variables, text)
                self._check_messages(messages, variables, prompt.origin)
                self._checked.add(shape)
            return self._with_prefill(text, messages[-1])
        except ValueError as error:
            raise InputError(f"{prompt.origin}: {error}") from error

    def plain_chat(self) -> str:
        """A conversation with nothing in it but the template's own text. Empty where there is no template."""
        try:
            return self._apply(_PLAIN_CHAT, self._config.chat_template_kwargs)
        except ValueError:
            return ""

    def write(self, messages: list[Message], tools: list[Tool] | None, opens_reply: bool = True) -> str:
        """An agent's conversation, in which every message is whole. Raises ValueError if the template refuses it."""
        return self._run(messages, self._variables(tools), add_generation_prompt=opens_reply)

    def source(self, tools: list[Tool] | None) -> str:
        return self._source(self._variables(tools))

    def _variables(self, tools: list[Tool] | None) -> dict[str, Any]:
        return self._config.chat_template_kwargs | ({"tools": tools} if tools else {})

    def _apply(self, messages: list[Message], variables: dict[str, Any]) -> str:
        prefilled = messages[-1]["role"] == "assistant"
        return self._run(messages, variables, add_generation_prompt=not prefilled, continue_final_message=prefilled)

    def _run(self, messages: list[Message], variables: dict[str, Any], **ending: bool) -> str:
        if not (images := list(images_in(messages))):
            return self._fill(messages, variables, self._source(variables), **ending)
        if not self._processor:
            raise ValueError(NO_VISION)
        mark, source = self._processor.mark, self._source(variables, has_images=True)
        messages = [with_parts(message, lambda _: {"type": "image"}) for message in messages]
        # A mark that a text spells is hidden, so that those which come out are the template's own.
        messages, variables = converted([messages, variables], str, lambda text: text.replace(mark, _HIDDEN_MARK))
        first, *pieces = self._fill(messages, variables, source, **ending).split(mark)
        if len(pieces) != len(images):
            roles = dict.fromkeys(each["role"] for each in messages if isinstance(each.get("content"), list))
            raise ValueError(
                f"the chat template writes {mark} {len(pieces)} time(s) for {len(images)} image(s), which are in "
                f"messages of the role(s) {', '.join(roles)}; most templates show a user's images"
            )
        tagged = (tag_of(image) + piece for image, piece in zip(images, pieces, strict=True))
        return "".join([first, *tagged]).replace(_HIDDEN_MARK, mark)

    def _fill(self, messages: list[Message], variables: dict[str, Any], source: str, **ending: bool) -> str:
        if self._processor and self._takes_only_parts(source):
            messages = list(map(_with_text_as_part, messages))
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, **ending, **variables | {"chat_template": source}
            )
        except Exception as error:  # a template is a program, and raises what it likes
            if (tools := variables.get("tools")) and (fuller := list(map(filled_in, tools))) != tools:
                return self._fill(messages, variables | {"tools": fuller}, source, **ending)
            raise ValueError(f"the chat template refuses this prompt: {error!s:.500}") from error
        return str(text)

    def _takes_only_parts(self, source: str) -> bool:
        """SmolVLM2's template shows nothing of a content that is a string."""

        def shows(message: Message) -> bool:
            with suppress(Exception):
                return "zzq" in self._tokenizer.apply_chat_template([message], chat_template=source, tokenize=False)
            return False

        if source not in self._only_parts:
            question = {"role": "user", "content": "zzq"}
            self._only_parts[source] = not shows(question) and shows(_with_text_as_part(question))
        return self._only_parts[source]

    def _source(self, variables: dict[str, Any], has_images: bool = False) -> str:
        tools, chosen = variables.get("tools"), variables.get("chat_template")
        if (key := (tools is not None, has_images)) not in self._sources:
            own = self._processor.chat_template if has_images and self._processor and not chosen else None
            is_usable = own and (not tools or "tools" in own)
            source = own if is_usable else self._tokenizer.get_chat_template(chosen, tools)
            self._sources[key] = with_clock(str(source), self._now)
        return self._sources[key]

    def _with_prefill(self, text: str, last: Message) -> str:
        prefix, is_prefilled = self._config.assistant_prefix or "", last["role"] == "assistant"
        if is_prefilled and reasoning_of(last):
            return text + prefix  # the template's think block holds the row's own text
        begun = last.get("content", "").strip() if is_prefilled else ""
        start = text.rindex(begun) if begun in text else len(text)
        return join_prefill(text[:start], text[start:], prefix)

    def _check_variables(self, messages: list[Message], variables: dict[str, Any], text: str) -> None:
        words = set(re.findall(r"\w+", self._source(variables)))
        for name, value in variables.items():
            if name in ("tools", "documents"):
                if value and self._apply(messages, variables | {name: None}) == text:
                    is_own = value is not self._config.chat_template_kwargs.get(name)
                    fix = "set data.tools_key=null" if is_own else "take them out of data.chat_template_kwargs"
                    raise ValueError(
                        f"the chat template leaves the {name} out, so the model would not see them; "
                        f"describe them in a message, or {fix}"
                    )
            elif name not in words and name != "chat_template":
                unread = f"the chat template never reads data.chat_template_kwargs.{name}"
                if close := difflib.get_close_matches(name, sorted(words), n=1, cutoff=0.9):
                    raise ValueError(f"{unread}; did you mean {close[0]}?")
                self.warnings[name] = f"{unread}, so it has no effect."

    def _check_messages(self, messages: list[Message], variables: dict[str, Any], origin: str) -> None:
        """Mark every text, and see which marks come out."""
        marked = copy.deepcopy(messages)
        marks: dict[str, tuple[int, str]] = {}  # each with its message and field
        for index, message in enumerate(marked):
            for field, holder, key in _texts(message):
                marks[mark := f"q{len(marks)}zq"] = index, field
                holder[key] += mark
            if has_thought(message):
                marks[mark := f"q{len(marks)}zq"] = index, "think block"
                message["content"] = _END_OF_THOUGHT.sub(mark, message["content"], count=1)
        text = self._apply(marked, variables).lower()
        for index, field in (place for mark, place in marks.items() if mark not in text):
            role = messages[index]["role"]
            subject = f"message {index + 1}" if field == "content" else f"the {field} of message {index + 1}"
            cause = f"the chat template leaves {subject} (role {role!r}) out, so the model would not see it"
            is_earlier_turn = any(message["role"] == "user" for message in messages[index:])
            if field == "think block":
                self.warnings.setdefault(field, f"{origin}: the chat template drops {subject}.")
            elif field in REASONING_FIELDS and is_earlier_turn and field in self._source(variables):
                # Thinking models are trained to see earlier turns without their reasoning.
                self.warnings.setdefault("reasoning", f"{origin}: the chat template drops {field} from earlier turns.")
            elif field != "content":
                raise ValueError(f"{cause}; write it into the content, or remove it")
            else:
                other = "system" if role == "developer" else "user"
                raise ValueError(f"{cause}; move its text to the {other} message, or remove it")


def reasoning_of(message: Message) -> str:
    """Under whichever name it has it. Empty if there is none."""
    return next(filter(None, map(message.get, REASONING_FIELDS)), "")


def has_thought(message: Message) -> bool:
    """Whether the content has a think block, which a template may cut out of it."""
    content = message.get("content", "")
    return message["role"] == "assistant" and "/" in content and bool(_END_OF_THOUGHT.search(content))


def _texts(message: Message) -> Iterator[tuple[str, dict[str, Any], str]]:
    """What a template has to show of a message: the field, and the mapping and key that hold its text."""
    for field in ("content", *REASONING_FIELDS):
        if isinstance(text := message.get(field), str) and text.strip():
            yield field, message, field
            if field in REASONING_FIELDS:  # the other names are copies, for other templates
                break
    for field in ("tool_calls", "function_call"):
        calls = message.get(field) or []
        for call in calls if isinstance(calls, list) else [calls]:
            function = call.get("function") or call if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"{field} must hold objects that name a function, not {call!r:.80}")
            yield field, function, "name"


def _with_text_as_part(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _shape(message: Message) -> tuple[str | bool, ...]:
    return (message["role"], has_thought(message), IMAGES in message, *(field for field, _, _ in _texts(message)))


def with_clock(template: str, now: datetime) -> str:
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in string.ascii_letters]
    table = json.dumps([(code, now.strftime(code)) for code in codes], ensure_ascii=False)
    return _MACRO.replace("CODES", table) + template


def join_prefill(head: str, begun: str, prefix: str) -> str:
    """`begun` is a final assistant message, `head` what the template put before it, and `prefix` follows both.

    Where they open a think block, it replaces an open or empty one that `head` ends with.
    """
    if not (tag := _THINKING.search(begun + prefix)):
        return head + begun + prefix
    opening, closing = tag[0], f"{tag[1]}/{tag[2]}{tag[3]}"
    if begun.count(opening) > begun.count(closing) and opening in prefix.partition(closing)[0]:
        raise ValueError(f"both the final assistant message and data.assistant_prefix open {opening}; keep one")
    for ending in (closing, opening):
        if head.rstrip().endswith(ending):
            head = head.rstrip().removesuffix(ending)
    return head + begun + prefix
