"""Agents that use the real `openai` and `anthropic` clients. Their assertions come back as the episode's failure."""

import json

import openai
import pydantic
import pytest

SYSTEM, QUESTION = "Be brief.", {"role": "user", "content": "Add."}
ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
FLAT_ADD = {"type": "function", "strict": False, **ADD}
CACHED = {"cache_control": {"type": "ephemeral"}}
ANTHROPIC_ADD = {"name": "add", "description": "Add.", "input_schema": ADD["parameters"], **CACHED}


class Verdict(pydantic.BaseModel):
    is_guilty: bool


def dispatch(base_url, api_key, model, prompt):
    """The row's prompt names the agent, and then its variant."""
    name, *variant = prompt.split()
    if name.startswith("messages"):
        import anthropic  # only `make test-clients` has it

        client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1" * ("streamed" in variant)), api_key=api_key)
    else:
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
    return globals()[name](client, model, *variant)


def chat(client, model):
    messages, tools = [{"role": "system", "content": SYSTEM}, QUESTION], [{"type": "function", "function": ADD}]
    while True:
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return (reply.content, reply.reasoning) == ("Done.", "enough")
        messages.append(reply)
        for call in reply.tool_calls:
            result = f"got {json.loads(call.function.arguments)}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(client, model, variant=None):
    settings = {"model": model, "instructions": SYSTEM, "tools": [FLAT_ADD], "input": [QUESTION]}
    while True:
        if variant == "streamed":
            with client.responses.stream(**settings) as stream:
                events, reply = list(stream), stream.get_final_response()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = client.responses.create(**settings)
            openai.types.responses.Response.model_validate(reply.to_dict())
        results = {
            call.id: {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": f"got {json.loads(call.arguments)}",
            }
            for call in reply.output
            if call.type == "function_call"
        }
        if not results:
            return (reply.output_text, reply.output[0].content[0].text) == ("Done.", "enough")
        if variant == "chained":
            settings |= {"previous_response_id": reply.id, "input": list(results.values())}
        elif variant == "referenced":
            settings["input"] += [
                *({"type": "item_reference", "id": item.id} for item in reply.output),
                *results.values(),
            ]
        elif variant == "interleaved":
            settings["input"] += [each for item in reply.output for each in (item, results.get(item.id)) if each]
        else:
            settings["input"] += [*reply.output, *results.values()]


def messages(client, model, variant=None):
    import anthropic

    system = [{"type": "text", "text": SYSTEM, **CACHED}]
    settings = {"model": model, "system": system, "tools": [ANTHROPIC_ADD], "messages": [QUESTION]}
    counted = client.messages.count_tokens(**settings).input_tokens
    while True:
        if variant == "streamed":
            with client.messages.stream(max_tokens=1000, **settings) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(max_tokens=1000, **settings)
            anthropic.types.Message.model_validate(reply.to_dict())
        assert (reply.usage.input_tokens == counted) == (len(settings["messages"]) == 1)
        if reply.stop_reason == "end_turn":
            return (reply.content[1].text, reply.content[0].thinking) == ("Done.", "enough")
        assert reply.stop_reason == "tool_use"
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": f"got {call.input}"}]}
            for call in reply.content
            if call.type == "tool_use"
        ]
        settings["messages"] += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def messages_runner(client, model):
    """It first asks the server to hold the conversation."""
    import anthropic

    @anthropic.beta_tool
    def add(a: int | str = 0) -> str:
        """Add."""
        return f"got {a}"

    settings = {"model": model, "system": SYSTEM, "messages": [QUESTION], "max_tokens": 1000}
    return client.beta.messages.tool_runner(tools=[add], **settings).until_done().content[-1].text == "Done."


def responses_branch(client, model):
    first = client.responses.create(model=model, instructions="Only at first.", input="One.")
    for text in ("Two.", "Three."):
        client.responses.create(model=model, previous_response_id=first.id, input=text)


def responses_cut_off(client, model):
    reply = client.responses.create(model=model, input="Go.", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with client.responses.stream(model=model, input="Go.", max_output_tokens=3) as stream:
        stream.get_final_response()


def messages_cut_off(client, model):
    reply = client.messages.create(model=model, messages=[QUESTION], max_tokens=3)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 3)
    reply = client.messages.create(model=model, messages=[QUESTION], max_tokens=99, stop_sequences=["never", "ne."])
    return (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == ("Do", "stop_sequence", "ne.")


def responses_parse(client, model):
    return client.responses.parse(model=model, input="Judge.", text_format=Verdict).output_parsed.is_guilty


def messages_parse(client, model):
    reply = client.messages.parse(model=model, messages=[QUESTION], max_tokens=99, output_format=Verdict)
    return reply.parsed_output.is_guilty


def responses_retry(client, model):
    first, again = (
        client.responses.create(model=model, input="Go.", extra_headers={"X-Stainless-Retry-Count": n}) for n in "01"
    )
    return first.id == again.id


def messages_retry(client, model):
    settings = {"model": model, "messages": [QUESTION], "max_tokens": 99}
    first, again = (client.messages.create(**settings, extra_headers={"X-Stainless-Retry-Count": n}) for n in "01")
    return first.id == again.id


def responses_err(client, model):
    image = {"type": "input_image", "image_url": "x"}
    for settings, code, words in [
        ({"input": []}, "invalid_value", "input: it has no message"),
        ({"input": [{"role": "user", "content": [image]}]}, "invalid_value", "input.0.content: .* nothing is fetched"),
        ({"input": [{"type": "web_search_call"}]}, "invalid_value", "web_search_call is not supported"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "invalid_value", "input.0.id"),
        ({"tools": [{"type": "web_search"}]}, "invalid_value", "tools: .* the type web_search"),
        ({"previous_response_id": "resp_other"}, "invalid_value", "previous_response_id"),
        ({"conversation": "conv_1"}, "invalid_value", "use previous_response_id"),
        ({"max_output_tokens": 0}, "invalid_value", "max_output_tokens"),
        ({"input": "x" * 9000}, "context_length_exceeded", "4000 tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as raised:
            client.responses.create(**{"model": model, "input": "Go."} | settings)
        assert raised.value.code == code
    return client.responses.create(model=model, input="Go.").status == "completed"


def messages_err(client, model):
    import anthropic

    def saying(*blocks):
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    image, usual = {"type": "image", "source": {}}, {"model": model, "messages": [QUESTION], "max_tokens": 99}
    for settings, status, kind, words in [
        (saying(image), 400, "invalid_request_error", "messages.0.content: .* give an image as data"),
        (
            saying({"type": "tool_result", "tool_use_id": "a", "content": [image]}),
            400,
            "invalid_request_error",
            "image",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "invalid_request_error", "20250305"),
        ({"messages": [QUESTION, {"role": "assistant", "content": "{"}]}, 400, "invalid_request_error", "prefill"),
        ({"stop_sequences": [""]}, 400, "invalid_request_error", "stop_sequences"),
        ({"system": "x" * 9000}, 400, "invalid_request_error", "prompt is too long"),
        ({"system": "x" * 17_000_000}, 413, "request_too_large", "16 MiB"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as raised:
            client.messages.create(**usual | settings)
        body = raised.value.body
        assert (raised.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    stranger = client.with_options(api_key="sk-other")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        stranger.messages.create(**usual)
    stranger.messages.create(**usual, extra_headers={"X-Api-Key": client.api_key})
    return [each.id for each in client.models.list()] == [model]


def responses_roles(client, model):
    first, _ = (client.responses.create(model=f"{model}:{role}", input="Go.") for role in ("player", "judge"))
    return {"roles": {"player": 1}, "turns": {first.id: 0.5}}


def messages_roles(client, model):
    settings = {"messages": [QUESTION], "max_tokens": 99}
    first, _ = (client.messages.create(model=f"{model}:{role}", **settings) for role in ("player", "judge"))
    return {"roles": {"player": 1}, "turns": {first.id: 0.5}}
