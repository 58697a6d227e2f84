"""Put an agent's messages in a form that the chat template shows whole, or refuse them."""

from collections.abc import Sequence
from itertools import takewhile

from megatron_grpo.agents.conversation.history import History
from megatron_grpo.chat.image_parts import IMAGES, joined
from megatron_grpo.chat.template import REASONING_FIELDS, reasoning_of
from megatron_grpo.records import Message

_INSTRUCTING = ("system", "developer")


def fit_roles(messages: Sequence[Message], history: History) -> list[Message]:
    """Where a template has one place for instructions, the first ones are joined, and a later one is a user's."""
    messages = list(messages)
    for role in {message["role"] for message in messages} - {"user", "assistant"}:
        if role not in _INSTRUCTING and not history.shows_role(role):
            what = "a tool's result" if role == "tool" else f"a message of the role {role!r}"
            raise ValueError(f"the model's chat template does not show {what}; send it as a user's")
        if role == "developer" and not history.shows_role(role):
            messages = with_role_renamed(messages, "developer", "system")
    if not history.shows_role("system"):
        opening = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
        role = "system" if history.shows_first_system else "user"
        first = [{"role": role, **joined(opening, "\n\n")}] if opening else []
        messages = first + with_role_renamed(messages[len(opening) :], "system", "user")
    return messages


def with_role_renamed(messages: Sequence[Message], old: str, new: str) -> list[Message]:
    return [each | {"role": new} if each["role"] == old else each for each in messages]


def require_paired_results(messages: Sequence[Message]) -> None:
    """Most templates show no ids, so after a call with no result, the model would take the next one's for it."""
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = [call.get("id") for call in message.get("tool_calls") or ()]
        elif waiting and message["role"] == "tool":
            expected, given = waiting.pop(0), message.get("tool_call_id")
            if given != expected and given in waiting:
                raise ValueError(f"the tool call {expected} has no result, though a later one has")


def fit_reply(message: Message, history: History) -> Message:
    """An assistant message that the model did not sample as it stands."""
    if IMAGES in message:
        raise ValueError("an assistant message has an image, which the model could not have written")
    calls = message.get("tool_calls") or ()
    if calls and not history.shows_calls:
        raise ValueError("the model's chat template does not show tool_calls; write an edited call in the content")
    if len(calls) > 1 and not history.takes_several_calls:
        raise ValueError("the model's chat template shows only one call in a message")
    reasoning = reasoning_of(message)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message
