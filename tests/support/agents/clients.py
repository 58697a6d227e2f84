"""Agents that use the real `openai` client. Their assertions come back as the episode's failure."""

import asyncio
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pydantic
import pytest

ADD = {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def dispatch(base_url, api_key, model, prompt, **columns):
    """The row's prompt names the agent."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)

    def ask(*messages, client=client, **settings):
        return client.chat.completions.create(model=model, messages=list(messages), **settings)

    return globals()[prompt](ask, client, **columns)


def uses_a_tool(ask, client, **_):
    first = ask(user("Add."), tools=[ADD])
    (call,) = (message := first.choices[0].message).tool_calls
    assert (first.choices[0].finish_reason, message.content, call.function.name) == ("tool_calls", None, "add")
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": str(sum(json.loads(call.function.arguments).values())),
    }
    second = ask(user("Add."), message, result, tools=[ADD])
    assert (
        second.usage.prompt_tokens
        > first.usage.total_tokens
        == first.usage.prompt_tokens + first.usage.completion_tokens
    )
    return second.choices[0].message.content == "It is 3."


def streams(ask, client, **_):
    options = {"tools": [ADD], "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="any", messages=[user("Add.")], **options) as stream:
        first = stream.get_final_completion()
    assert first.usage.completion_tokens > 20
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "3"}]}
    chunks = list(ask(user("Add."), message, result, tools=[ADD], stream=True))
    assert chunks[-1].choices[0].finish_reason == "stop"
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is 3."


def limits_itself(ask, client, **_):
    stopped = ask(user("Go."), stop=["never", "Observation:"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("the end ", "stop")
    cut = ask(user("Go."), stopped.message, user("More."), max_tokens=3).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("the", "length")
    ask(user("Go."), stopped.message, user("More."), cut.message, user("Again."), max_completion_tokens=10**6)


def branches(ask, client, **_):
    first, second = ask(user("Go."), n=2).choices
    ask(user("Go."), second.message, user("More."))
    return first.index + second.index


def asks_at_once(ask, client, **_):
    async def all_three():
        concurrent = openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key)
        await asyncio.gather(*(ask(user(text), client=concurrent) for text in ("a", "b", "a")))

    asyncio.run(all_three())


def abandons(ask, client, **_):
    for _ in range(5):  # more than its turns
        with pytest.raises(openai.APITimeoutError):
            ask(user("Go."), client=client.with_options(timeout=0.1, max_retries=0))
    ask(user("Go."))


def retries_too_late(ask, client, **_):
    first = ask(user("Go."))
    return first.id == ask(user("Go."), extra_headers={"X-Stainless-Retry-Count": "1"}).id


def gives_up_forever(ask, client, **_):
    while True:
        with pytest.raises(openai.APITimeoutError):
            ask(user("Go."), client=client.with_options(timeout=0.1, max_retries=0))


def times_out_once(ask, client, **_):
    ask(user("Go."), client=client.with_options(timeout=3, max_retries=1))


def asks_again_and_retries_too_late(ask, client, **_):
    with pytest.raises(openai.APITimeoutError):
        ask(user("Go."), client=client.with_options(timeout=0.3, max_retries=0))
    return retries_too_late(ask, client)


def errs_after_a_limit(ask, client, **_):
    with pytest.raises(openai.BadRequestError):
        never_stops(ask, client)
    json.loads("no JSON")


def overflows_beside_another_call(ask, client, **_):
    ask(user("The first call is slow to be sent."))
    with ThreadPoolExecutor() as pool:
        pool.submit(ask, user("Go."))
        time.sleep(1)
        with pytest.raises(openai.BadRequestError):
            ask(user("x" * 3000))


def raises_in_a_task(ask, client, **_):
    async def open_it():
        raise OSError(os.fsdecode(b"caf\xe9"))

    async def run():
        async with asyncio.TaskGroup() as group:
            group.create_task(open_it())

    asyncio.run(run())


def biases(ask, client, **_):
    ask(user("Go."), temperature=0, top_p=0.5, seed=0, presence_penalty=0, user="me")
    ask(user("Go."), temperature=0.1)


def errs(ask, client, **_):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    for messages, settings, status, code, words in [
        ([user("Go.")], {"client": client.with_options(api_key="sk-other")}, 401, "invalid_api_key", "key"),
        ([], {}, 400, "invalid_value", "messages"),
        ([image], {}, 400, "invalid_value", "nothing is fetched"),
        ([{"role": "robot", "content": "."}], {}, 400, "invalid_value", "messages.0.role"),
        ([user("Go.")], {"max_tokens": 0}, 400, "invalid_value", "max_tokens"),
        ([user("Go.")], {"tools": [{"type": "web_search"}]}, 400, "invalid_value", "a function with a name"),
        ([user("Go.")], {"functions": [ADD["function"]]}, 400, "invalid_value", "send them as tools"),
        ([user("Go.")], {"n": 10**9}, 400, "max_turns_exceeded", "agent.max_turns"),
        ([user("x" * 3000)], {}, 400, "context_length_exceeded", "2000 tokens"),
        ([user("x" * 1_000_000)], {}, 400, "context_length_exceeded", "far more"),
        ([user("Go.")], {"extra_body": {"x": [[]] * 500_000}}, 400, "context_length_exceeded", "opening brackets"),
        ([user("x" * 5_000_000)], {}, 400, "context_length_exceeded", "far more"),
        ([user("x" * 17_000_000)], {}, 413, "request_too_large", "16 MiB"),
    ]:
        with pytest.raises(openai.APIStatusError, match=words) as raised:
            ask(*messages, **settings)
        assert (raised.value.status_code, raised.value.code) == (status, code)
    with pytest.raises(openai.NotFoundError, match="chat/completions"):
        client.completions.create(model="any", prompt="Go.")
    headers = {"Authorization": f"Bearer {client.api_key}"}
    broken = httpx.post(f"{client.base_url}chat/completions", content=b"{", headers=headers)
    assert (broken.status_code, broken.json()["error"]["type"]) == (400, "invalid_request_error")
    assert client.base_url.host == "127.0.0.1"
    assert len(client.models.list().data) == 1
    ask(user("Go."))
    return 1


def never_stops(ask, client, **_):
    while True:
        ask(user("Go."))


def tries_the_last_key(ask, client, note, **_):
    if Path(note).exists():
        with pytest.raises(openai.AuthenticationError):
            ask(user("Go."), client=client.with_options(api_key=Path(note).read_text()))
    Path(note).write_text(client.api_key)
    ask(user("Go."))


def asks_once(ask, client, **_):
    ask(user("asks_once"))
    return 1


def raises(ask, client, **_):
    ask(user("Go."))
    raise RuntimeError("no luck")


def crashes(ask, client, **_):
    os._exit(4)


def hangs(ask, client, **_):
    while True:  # refused calls do not keep it alive
        with pytest.raises(openai.BadRequestError):
            ask(user("Go."), n=0)
        time.sleep(0.05)


def stays_silent(ask, client, **_):
    return 1


def returns_its_answer(ask, client, **_):
    return ask(user("Go.")).choices[0].message.content


async def summarises(base_url, api_key, prompt):
    """Two turns, and then a third in which a summary stands for the first."""
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def ask(*messages):
        answer = await client.chat.completions.create(model="any", messages=list(messages), temperature=0)
        return answer.choices[0].message

    first = await ask(user(prompt))
    second = await ask(user(prompt), first, user("</s>a:more"))
    if len(first.content) % 3:
        second = await ask(user(f"So far: {first.content[:3]}"), second, user("Finish."))
    return sum(map(ord, first.content + second.content)) % 10 / 10


def loops_by_chance(base_url, api_key):
    client, loops = openai.OpenAI(base_url=base_url, api_key=api_key), random.random() < 0.6
    messages = [user("Go.")]
    while len(messages) == 1 or loops:
        messages += [client.chat.completions.create(model="any", messages=messages).choices[0].message, user("More.")]
    return 1


def fails_in_three_ways(base_url, api_key):
    openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model="any", messages=[user("Go.")])
    return random.choice([lambda: {}["lost"], lambda: 1 / 0, lambda: {"points": 1}])()


def retries_every_error(ask, client, **_):
    while True:
        with suppress(openai.OpenAIError):
            ask(user("Go."))


def wraps_the_refusal(ask, client, **_):
    try:
        never_stops(ask, client)
    except openai.BadRequestError as error:
        raise RuntimeError("the model failed") from error


def shortens_what_was_refused(ask, client, **_):
    for length in (4000, 3000, 10):
        with suppress(openai.BadRequestError):
            return len(ask(user("x" * length)).choices)


def asks_for_a_schema(ask, client, **_):
    class Verdict(pydantic.BaseModel):
        is_guilty: bool

    assert client.models.list().data[0].id == "model"
    answer = client.chat.completions.parse(model="any", messages=[user("Judge.")], response_format=Verdict)
    return answer.choices[0].message.parsed.is_guilty


def answers_out_of_order(ask, client, **_):
    message = ask(user("Add."), tools=[ADD]).choices[0].message
    first, second = (
        {"role": "tool", "tool_call_id": call.id, "content": f"for {call.function.arguments}"}
        for call in message.tool_calls
    )
    with pytest.raises(openai.BadRequestError, match="has no result"):
        ask(user("Add."), message, second, tools=[ADD])
    ask(user("Add."), message, second, first, tools=[ADD])


def sends_a_huge_result(ask, client, **_):
    ask(user("Go."))
    ask(user("x" * 17_000_000))
