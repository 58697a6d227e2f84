"""A call that a real chat template renders parses back to itself. Any other reply is malformed, never another call."""

import json
import random
import re
from functools import cache

import pytest

from megatron_grpo.agents.conversation.dialogue import Chat
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.parsing.arguments import typed
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.records import Completion
from tests.support.agents.stage import KIMI, OLD_GRANITE, OLD_MISTRAL, call, save_chat_model

QUESTION = {"role": "user", "content": "Go."}
DEFINITIONS = {
    "Point": {"type": "object", "properties": {"x": {"type": "integer"}}},
    "Level": {"enum": [1, 2]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "array"}]},
}
TAGS = [
    *("<tool_call>", "</tool_call>", "<function=view>", "</function>", "</parameter>", "<parameter=", "<arg_key>"),
    *("</arg_key>", "</arg_value>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<｜tool▁call▁end｜>"),
    *("<|tool_call_end|>", "<|python_tag|>", "<s>", "```"),
]
WORDS = [*TAGS, *"\"'\\{}[]:,<>&\n\t é😀", "\\n", "\r\n", "null", "None", "true", "7", "007", "1.10", "[1]", "word"]


def text(draw):
    return "".join(draw.choices(WORDS, k=draw.randrange(5)))


def anything(draw, depth=3):
    kinds = [text(draw), draw.randint(-9, 10**20), draw.uniform(-1, 1), draw.random() < 0.5, None]
    if depth and draw.random() < 0.6:
        items = [anything(draw, depth - 1) for _ in range(draw.randrange(3))]
        return draw.choice([items, {text(draw): item for item in items}])
    return draw.choice(kinds)


ARGUMENTS = {  # each one's schema, and how to draw a value
    "text": ({"type": "string"}, text),
    "more": ({"allOf": [{"type": "string"}]}, text),
    "count": ({"type": "integer"}, lambda draw: draw.randint(-5, 5)),
    "share": ({"type": ["number", "null"]}, lambda draw: draw.choice([draw.random() * 1e-9, 3, None])),
    "flag": ({"type": "boolean"}, lambda draw: draw.random() < 0.5),
    "items": ({"$ref": "#/$defs/Loop"}, lambda draw: [anything(draw), text(draw)]),
    "point": ({"allOf": [{"$ref": "#/$defs/Point"}]}, lambda draw: {"x": 1, text(draw): anything(draw)}),
    "level": ({"$ref": "#/$defs/Level"}, lambda draw: draw.choice([1, 2])),
    "choice": ({"enum": ["1", 2, None, "on"]}, lambda draw: draw.choice(["1", 2, None, "on"])),
}
PARAMETERS = {
    "type": "object",
    "properties": {name: schema for name, (schema, _) in ARGUMENTS.items()},
    "$defs": DEFINITIONS,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": PARAMETERS}}
    for name in ("erase", "view")
]
WITHOUT_QUOTES = ["qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_5_nothink", "glm4moe", "glm4_7"]
FORMATS = {
    **{name: name for name in WITHOUT_QUOTES},
    **{name: name for name in ("qwen2_5", "qwen3", "gptoss", "deepseekv3_v4", "deepseekv3_v5", "llama3_1")},
    "mistral": "mistral_medium_3_5",
    "old_mistral": OLD_MISTRAL,
    "kimi": KIMI,
    "old_granite": OLD_GRANITE,
}


class Model:
    def __init__(self, folder, template):
        self.codec = Codec(save_chat_model(folder, template), DataConfig())
        self.chat, self.template = Chat(self.codec, 8, 10_000), template
        self.prompt = self.chat.history.write([QUESTION], TOOLS)

    def render(self, functions):
        """What the model has to write for these calls, as its template has it."""
        if self.template == OLD_GRANITE:  # its template leaves the calls to the content
            return "<|tool_call|>" + json.dumps(functions)
        calls = [{"type": "function", "id": f"functions.{each['name']}:0", "function": each} for each in functions]
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        whole = self.chat.history.write([QUESTION, message], TOOLS, opens_reply=False)
        shared = next((i for i, pair in enumerate(zip(self.prompt, whole, strict=False)) if len(set(pair)) > 1), None)
        if shared is not None:  # the prompt opens or closes a thought, which this message has not
            shared = self.prompt.rfind("<", 0, shared + 1)
        reply = whole[len(self.prompt) if shared is None else shared :].rstrip("\n")
        reply = reply.removesuffix("<|tool_response>")  # with which Gemma 4 stops
        return reply if self.codec.harmony else reply.removesuffix(self.codec.tokenizer.eos_token)

    def parse(self, reply):
        encode = self.codec.tokenizer.encode
        ids = encode(reply) + [self.codec.tokenizer.eos_token_id] * (not reply.endswith("<|call|>"))
        return self.chat.parser.parse(Completion(ids, [], "stop", []), encode(self.prompt[-40:]), TOOLS)

    def calls(self, reply):
        """None if the reply is malformed."""
        message, malformed = self.parse(reply)
        return None if malformed else [each["function"] for each in message.get("tool_calls", ())]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: Model(tmp_path_factory.mktemp("model"), FORMATS.get(name, name)))


def draw_calls(draw, most):
    def arguments():
        return {name: ARGUMENTS[name][1](draw) for name in draw.sample(sorted(ARGUMENTS), draw.randrange(4))}

    return [{"name": draw.choice(["erase", "view"]), "arguments": arguments()} for _ in range(draw.randint(1, most))]


def exactly(value):
    """Unlike ==, it tells 1 from True."""
    return json.dumps(value)


@pytest.mark.parametrize("name", FORMATS)
def test_any_call_that_the_template_renders_parses_back_to_itself(model, name):
    draw, speaker, refused = random.Random(name), model(name), 0
    for _ in range(300):
        functions = draw_calls(draw, 3 if speaker.chat.history.takes_several_calls else 1)
        reply = speaker.render(functions)
        found = speaker.calls(reply)
        if found is None and name in WITHOUT_QUOTES:  # only where a bare string also spells the rest of a call
            assert any(tag in exactly(functions) for tag in ("<parameter=", "</arg_value>", "</parameter>")), reply
            refused += 1
        else:
            assert exactly(found) == exactly(functions), reply
    assert refused < 10


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])  # they write None and null
def test_any_call_with_plain_keys_that_gemma_4_renders_parses_back_to_itself(model, name):
    def with_plain_keys(value):
        """Its templates sort the keys, and do not quote them."""
        if isinstance(value, dict):
            return {f"key é-{place}": with_plain_keys(item) for place, item in enumerate(value.values())}
        return list(map(with_plain_keys, value)) if isinstance(value, list) else value

    draw, speaker = random.Random(name), model(name)
    for _ in range(100):
        functions = [each | {"arguments": with_plain_keys(each["arguments"])} for each in draw_calls(draw, 3)]
        assert exactly(speaker.calls(reply := speaker.render(functions))) == exactly(functions), reply


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])  # the second's prompt has an empty thought
def test_gemma_4_thinks_in_a_channel(model, name):
    speaker, erase = model(name), "<|tool_call>call:erase{}<tool_call|>"
    thought, encode = f"Not {erase}.\n<channel|>", speaker.codec.tokenizer.encode
    assert speaker.codec.decode(encode(f"<|channel>thought\n{thought}7<turn|>")) == f"<|channel>thought\n{thought}7"
    for prompt, opening in (("<|turn>model\n", "<|channel>thought\n"), ("<tool_response|><|channel>thought\n", "")):
        ids = encode(f"{opening}{thought}Look.<|tool_call>call:view{{count:1}}<tool_call|><|tool_response>")
        assert speaker.chat.parser.parse(Completion(ids, [], "stop", []), encode(prompt), TOOLS).message == {
            "role": "assistant",
            "content": "Look.",
            "reasoning_content": f"Not {erase}.",
            "tool_calls": [{"type": "function", "function": {"name": "view", "arguments": {"count": 1}}}],
        }


@pytest.mark.parametrize("name", [*FORMATS, "gemma4_v5"])
def test_a_reply_that_lost_a_tag_is_never_another_call(model, name):
    speaker = model(name)
    functions = [
        {"name": "erase", "arguments": {"text": "a", "count": 1}},
        {"name": "view", "arguments": {"text": "b", "flag": True}},
    ][: 2 if speaker.chat.history.takes_several_calls else 1]
    reply, malformed = speaker.render(functions), 0
    pieces = [piece for piece in re.split(r"(<[^<>]*>|\[[A-Z_]+\]|[{}])", reply) if piece]
    for place in (place for place, piece in enumerate(pieces) if piece[0] in "<{}" or piece[0] + piece[-1] == "[]"):
        found = speaker.calls(changed := "".join(pieces[:place] + pieces[place + 1 :]))
        assert found in (None, [], functions) or speaker.render(found) == changed, changed
        malformed += found is None
    assert malformed >= 2


def function(name, **texts):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in texts.items())
    return f"<function={name}>\n{parameters}</function>\n"


def tagged(*functions):
    return f"<tool_call>\n{''.join(functions)}</tool_call>"


def test_two_functions_in_one_tag_each_get_their_own_arguments(model):
    assert model("qwen3_5_nothink").calls(tagged(function("erase", text="a"), function("view", text="b"))) == [
        {"name": "erase", "arguments": {"text": "a"}},
        {"name": "view", "arguments": {"text": "b"}},
    ]


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("qwen3_coder", tagged(function("view", text="a\n</parameter>\nb")), {"text": "a\n</parameter>\nb"}),
        ("qwen3_coder", '<tool_call><function=view>{"count": 1}</function></tool_call>', {"count": 1}),
        ("qwen3_coder", tagged(function("view", items="['ash', 'elm']")), {"items": ["ash", "elm"]}),
        (
            "glm4moe",
            "<tool_call>view<arg_key>text</arg_key><arg_value>a</arg_value>b</arg_value></tool_call>",
            {"text": "a</arg_value>b"},
        ),
        ("qwen2_5", call("view", '{"text": "</tool_call>"}'), {"text": "</tool_call>"}),
    ],
)
def test_an_argument_arrives_whole(model, name, reply, arguments):
    assert model(name).calls(reply) == [{"name": "view", "arguments": arguments}]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", call("view", '{"text": "a", "text": "b"}')),
        ("qwen2_5", '<tool_call>{"name": "view", "text": "a"}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "erase"} {"name": "view"}</tool_call>'),
        ("qwen2_5", f"I could {call('erase')} but no.</think>{call('view')}"),
        *(("qwen2_5", call("view", f'{{"items": {"[" * depth}{"]" * depth}}}')) for depth in (500, 5000)),
        *(("qwen3_coder", tagged(function("view", items="[" * depth + "]" * depth))) for depth in (500, 5000)),
        ("gptoss", f' to=functions.view<|channel|>commentary<|message|>{{"items": {"[" * 500}{"]" * 500}}}<|call|>'),
        ("qwen3_coder", tagged(function("erase", text="a")).replace("</function>", function("view", text="b"))),
        ("qwen3_coder", tagged(function("view", text="a")).replace("</function>", "b</function>")),
        *(
            ("gemma4_v5", f"<|tool_call>call:view{{{arguments}}}<tool_call|>")
            for arguments in ("count:1,count:2", "text:word", '"count":1', f"items:{'[' * 500}{']' * 500}")
        ),
        ("llama3_1", '{"name": "erase", "parameters": {}}; {"name": "view", "parameters": {}}'),
    ],
    ids=lambda value: value[:30],
)
def test_what_can_be_read_in_two_ways_or_is_nested_too_deeply_is_one_malformed_call(model, name, reply):
    assert model(name).calls(reply) is None


@pytest.mark.parametrize(
    ("name", "reply", "content", "names"),
    [
        ("qwen2_5", f"<think>{call('erase')}</think>No.", f"<think>{call('erase')}</think>No.", []),
        ("qwen2_5", f"Hm <think>{call('erase')}</think>{call('view')}", f"Hm <think>{call('erase')}</think>", ["view"]),
        ("qwen2_5", f"<think>{call('erase')}", f"<think>{call('erase')}", []),
        ("qwen2_5", f"First {call('view')} and{call('view')} last.", "First  and last.", ["view"] * 2),
        ("qwen3", "<think>a</think>\n\n  Use <think> tags.", "  Use <think> tags.", []),
        ("qwen3", f"<think>a</think>See <think>b</think> c{call('view')}", "See <think>b</think> c", ["view"]),
        ("mistral", "[THINK][TOOL_CALLS]erase[ARGS]{}[/THINK]", "[THINK][TOOL_CALLS]erase[ARGS]{}[/THINK]", []),
    ],
    ids=range(7),
)
def test_only_calls_outside_thinking_run_and_the_content_is_whole(model, name, reply, content, names):
    message, malformed = model(name).parse(reply)
    assert (message["content"], malformed) == (content, None)
    assert [each["function"]["name"] for each in message.get("tool_calls", ())] == names


def test_a_response_template_for_a_known_format_does_not_cut_calls_short(tmp_path):
    speaker = Model(tmp_path, "qwen2_5")
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    speaker.codec.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    speaker.chat = Chat(speaker.codec, 8, 10_000)
    assert speaker.calls(call("view", '{"text": "</tool_call>"}'))[0]["arguments"] == {"text": "</tool_call>"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "number"]}, "1", 1),
        ({"const": True}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "('a', None)", ["a", None]),
        ({"items": {}}, "[1]", [1]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "007", "007"),
        ({"$ref": "#/nowhere/else"}, "2", 2),
        ("odd", "a", "a"),
    ],
)
def test_bare_text_gets_the_type_that_its_schema_allows(schema, text, value):
    assert exactly(typed(text, "key", {"properties": {"key": schema}})) == exactly(value)
