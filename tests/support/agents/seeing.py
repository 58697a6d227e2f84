"""Tools, environments, agents and rewards that deal in images. Their assertions come back as failures."""

import base64
import io
import json
import urllib.error
import urllib.request

import PIL.Image


def picture(width, height=16):
    return PIL.Image.new("RGB", (width, height), (width, 90, 200))


def file_of(width):
    picture(width).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def look(form: str) -> object:
    """Look at it.

    Args:
        form: How the picture is returned.
    """
    data = base64.b64encode(file_of(24)).decode()
    return {
        "object": picture(24),
        "bytes": file_of(24),
        "parts": [{"type": "image", "image": picture(24)}, {"type": "text", "text": "<|image_pad|>"}],
        "mcp": ["Here:", {"type": "image", "data": data, "mimeType": "image/png"}],
        "url": [{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}],
        "damaged": file_of(24)[:60],
        "narrow": picture(1, 300),
        "nested": {"result": {"crop": picture(24)}},
        "container": {"image": {"id": "sha256:0f"}},
        "hits": [{"type": "image", "url": "https://example.invalid/a.png", "title": "A hit"}],
    }[form]


class Camera:
    def reset(self, image, **row):
        return ["Wider:", picture(image.width + 16)]


class Game:
    def init(self, prompt):
        assert prompt[0]["content"][0]["image"].size == (16, 16)
        return prompt, {}

    def step(self, action):
        shown = [{"role": "user", "content": [{"type": "image", "image": picture(32)}]}]
        return {"observations": shown, "reward": 1.0, "done": action == "Done."}


def _post(base_url, api_key, path, body):
    request = urllib.request.Request(base_url + path, json.dumps(body).encode(), {"Authorization": f"Bearer {api_key}"})
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return {"status": error.code, **json.load(error)}


def client(base_url, api_key, prompt, api):
    """It sends the prompt's image, is refused a damaged one, and returns another as a tool's result."""
    first, question = prompt[0]["content"]
    urls = [first["image_url"]["url"], f"data:image/png;base64,{base64.b64encode(file_of(24)).decode()}"]
    urls.append(urls[1][:102])
    path, field = {"chat": ("/chat/completions", "messages"), "responses": ("/responses", "input")}.get(
        api, ("/messages", "messages")
    )
    own, second, damaged = (
        {
            "chat": {"type": "image_url", "image_url": {"url": url}},
            "responses": {"type": "input_image", "image_url": url},
            "messages": {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
        }[api]
        for url in urls
    )
    schema = {"type": "object", "properties": {}}
    tool = {
        "chat": {"type": "function", "function": {"name": "look", "parameters": schema}},
        "responses": {"type": "function", "name": "look", "parameters": schema},
        "messages": {"name": "look", "input_schema": schema},
    }[api]

    def ask(messages):
        return _post(base_url, api_key, path, {field: messages, "tools": [tool]})

    refusal = ask([{"role": "user", "content": [damaged]}])
    assert (refusal["status"], "damaged" in refusal["error"]["message"]) == (400, True)
    reply = ask(messages := [{"role": "user", "content": [own, question]}])
    if api == "chat":
        message = reply["choices"][0]["message"]
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": [second]}]
    elif api == "responses":
        result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": [second]}
        messages += [*reply["output"], result]
    else:
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": [second]}
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
        counted = _post(base_url, api_key, "/messages/count_tokens", {"messages": messages[:1], "tools": [tool]})
        assert counted["input_tokens"] == reply["usage"]["input_tokens"]
    assert "usage" in (answer := ask(messages)), answer
    return 1.0


def widths_seen(prompts, completions, image, **columns):
    """The row's picture, the prompt's and each tool's, as two digits each."""
    parts = [
        part for each in prompts[0] + completions[0] if isinstance(each["content"], list) for part in each["content"]
    ]
    pictures = [image[0], *(part["image"] for part in parts if part["type"] == "image")]
    return [float("".join(str(each.width) for each in pictures))] * len(completions)


def by_width(completion_ids, image):
    """It differs within a group, and tells which picture the row had."""
    return [sum(ids) % 7 / 10 + (each.width if each else 0) for ids, each in zip(completion_ids, image, strict=True)]
