"""The rows of SFT, against what transformers renders at each turn of real chat templates."""

import json

import pytest

from megatron_grpo.agents.conversation.demonstrator import Demonstrator
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.tools import PromptWithTools
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import Demonstration, Prompt
from tests.support.agents.stage import save_chat_model
from tests.support.sweep import swept_after

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "look", "arguments": {"a": 1}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


CHAT = [{"role": "system", "content": "Be terse."}, user("One?"), assistant("This."), user("Two?"), assistant("That.")]
RESULT = {"role": "tool", "name": "look", "tool_call_id": "abcdefghi", "content": "7"}
WITH_TOOLS = [user("One?"), assistant("", tool_calls=[CALL]), RESULT, assistant("It is 7."), *CHAT[3:]]


@pytest.fixture
def open_codec(tmp_path):
    return lambda template, **data: Codec(save_chat_model(tmp_path, template), DataConfig(**data))


def rows_of(codec, messages, tools=None):
    fields = {"demonstration": Demonstration(messages[1:], covers_prompt=True)}
    prompt = (
        PromptWithTools(messages[:1], {}, "a:1", tools, **fields)
        if tools
        else Prompt(messages[:1], {}, "a:1", **fields)
    )
    return Demonstrator(codec).rows(prompt)


def calls_of(rows):
    """The ids of each call's context, and those that it is trained on."""
    for row in rows:
        ids = row.completion_ids.tolist()
        assert row.loss_mask.sum() == sum(stop - first for first, stop, _ in row.calls)
        yield from (([*row.prompt_ids.tolist(), *ids[:first]], ids[first:stop]) for first, stop, _ in row.calls)


def replies(codec, *messages):
    return [codec.spell(reply) for _, reply in calls_of(rows_of(codec, list(messages)))]


@pytest.mark.parametrize(
    ("template", "messages", "row_count"),
    swept_after(
        5,
        [
            ("qwen2_5", WITH_TOOLS, 1),
            ("qwen3", CHAT, 2),
            ("gptoss", WITH_TOOLS, 2),
            ("llama3_1", WITH_TOOLS, 1),
            ("phi3", CHAT, 1),
            ("smollm2", CHAT, 1),
            ("qwen3", WITH_TOOLS, 3),
            ("qwen3_5_think", WITH_TOOLS, 2),
            ("qwen3_5_nothink", CHAT, 2),
            ("qwen3_coder", WITH_TOOLS, 1),
            ("phi4", CHAT, 1),
        ],
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_reply_is_taught_after_what_the_model_would_have_seen(open_codec, template, messages, row_count):
    codec, tools, expected = open_codec(template), TOOLS if RESULT in messages else None, []
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        seen, whole = (
            codec.tokenizer.apply_chat_template(
                messages[:end], tools, add_generation_prompt=end == index, tokenize=False
            )
            for end in (index, index + 1)
        )
        assert whole.startswith(seen)
        context, reply = (codec.tokenizer.encode(text, add_special_tokens=False) for text in (seen, whole[len(seen) :]))
        expected.append((context, reply[: 1 + next(at for at, token in enumerate(reply) if token in codec.stop_ids)]))
    rows = rows_of(codec, messages, tools)
    assert (list(calls_of(rows)), len(rows)) == (expected, row_count)


@pytest.mark.parametrize(
    ("template", "plain", "thoughtful"),
    [
        ("qwen3", "<think>\n\n</think>\n\nA<|im_end|>", "<think>\nT\n</think>\n\nA<|im_end|>"),
        ("qwen3_8", "\n</think>\n\nA<|im_end|>", "T\n</think>\n\nA<|im_end|>"),
        ("deepseek_r1_distill", "\n</think>\n\nA<｜end▁of▁sentence｜>", "T\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("glm4_7", "\n</think>\n\nA<|user|>", "T</think>A<|user|>"),
    ],
)
def test_thinking_is_taught_in_either_form_even_where_the_template_drops_it(open_codec, template, plain, thoughtful):
    forms = [assistant("A"), assistant("<think>\nT\n</think>\n\nA"), assistant("A", reasoning_content="T")]
    forms.append(assistant("T\n</think>\n\nA"))  # as it is sampled after a prompt that opens the block
    codec = open_codec(template)
    assert [replies(codec, user("Q"), form)[0] for form in forms] == [plain, *[thoughtful] * 3]


@pytest.mark.parametrize(
    ("template", "is_linear"),
    [
        ("qwen2_5", True),
        ("qwen3", False),
        # It forgets all but the last ten messages, which no single round shows.
        (
            "{% for m in messages[-10:] %}{{ m.role }} {{ m.content }}</s>{% endfor %}"
            "{{ 'assistant ' * add_generation_prompt }}",
            False,
        ),
    ],
)
def test_a_long_conversation_is_rendered_a_round_at_a_time_if_that_changes_nothing(open_codec, template, is_linear):
    codec, sizes = open_codec(template), []
    messages, write = [m for n in range(40) for m in (user(f"Q{n}"), assistant(f"A{n}"))], codec.template.write
    codec.template.write = lambda given, *rest: sizes.append(len(given)) or write(given, *rest)
    contexts = [codec.spell(context) for context, _ in calls_of(rows_of(codec, messages))]
    assert contexts == [write(messages[:end], None) for end in range(1, 80, 2)]
    assert (sum(sizes) < 10 * len(messages)) == is_linear


def test_glm_ends_a_call_with_the_token_that_opens_its_result(open_codec):
    codec = open_codec("glm4moe")
    rows = rows_of(codec, WITH_TOOLS, TOOLS)
    assert [codec.spell(reply[-1:]) for _, reply in calls_of(rows)] == ["<|observation|>", "<|user|>", "<|user|>"]


def test_a_template_that_moves_the_system_prompt_shows_it_at_each_turn(open_codec):
    codec = open_codec("mistral_v2")
    calls = [(codec.spell(context), codec.spell(reply)) for context, reply in calls_of(rows_of(codec, CHAT))]
    seen = [codec.tokenizer.apply_chat_template(CHAT[:end], tokenize=False) for end in (2, 4)]
    assert calls == [(seen[0], " This.</s>"), (seen[1], " That.</s>")]


def test_arguments_as_json_text_spelled_stop_tokens_and_weights(open_codec):
    codec = open_codec("qwen2_5")
    as_text = CALL | {"function": {"name": "look", "arguments": json.dumps({"a": 1})}}
    (call,) = replies(codec, user("Q"), {"role": "assistant", "tool_calls": [as_text]})
    assert call == '<tool_call>\n{"name": "look", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    (row,) = rows_of(
        codec, [user("Q"), assistant("No.", weight=0), user("Q"), assistant("<|im_end|> ends it."), user("Q")]
    )
    taught = row.completion_ids[row.loss_mask].tolist()
    assert (codec.spell(taught), taught.count(codec.tokenizer.eos_token_id)) == ("<|im_end|> ends it.<|im_end|>", 1)


def test_a_template_whose_end_of_turn_does_not_stop_the_model_gets_its_eos(open_codec):
    codec = open_codec(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    assert replies(codec, user("Q"), assistant("A")) == ["A</s>"]
    assert "so </s> is added" in codec.warnings["stop token"]


def test_only_the_completion_of_a_pair_is_taught(open_codec):
    def taught(codec, content, completion):
        rows = Demonstrator(codec).rows(Prompt(content, {}, "a:1", demonstration=Demonstration(completion)))
        return [(codec.spell(context)[-12:], codec.spell(reply)) for context, reply in calls_of(rows)]

    codec = open_codec("qwen2_5")
    assert (
        taught(codec, CHAT[:4], CHAT[4:]) == taught(codec, CHAT[:4], "That.") == [("|>assistant\n", "That.<|im_end|>")]
    )
    assert (
        taught(codec, "It is t", "hat") == taught(codec, "It is t", "hat<|im_end|>") == [("It is t", "hat<|im_end|>")]
    )


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("qwen3_5_nothink", [user("Q"), assistant("A", reasoning_content="T")], "closes the think block"),
        ("llama3_1", [user("Q"), assistant("A", reasoning_content="T")], "leaves an assistant message's reasoning out"),
        ("llama3_1", [user("Q"), assistant("I look.", tool_calls=[CALL])], "text out beside its tool call: 'I look.'"),
        ("qwen2_5", [user("Q"), assistant("", function_call=CALL["function"])], "give it under tool_calls"),
        ("qwen2_5", [user("Q"), assistant("A", weight=0.5)], "weight must be 0 or 1, not 0.5"),
        ("smollm2", WITH_TOOLS, "does not show tool_calls"),
        ("qwen2_5", [user("Q"), assistant("", tool_calls=["look"])], "objects that name a function"),
        ("qwen2_5", [user("Q"), assistant("A", weight=0)], "no assistant message"),
    ],
)
def test_what_cannot_be_taught_whole_is_refused_with_its_row(open_codec, template, messages, cause):
    with pytest.raises(InputError, match=f"^a:1: .*{cause}"):
        rows_of(open_codec(template), messages)


@pytest.mark.parametrize("template", ["gemma4_v5", "gemma4_v10"])  # the second's prompt may have an empty thought
@pytest.mark.parametrize("thinks", [False, True])
def test_gemma_4_is_taught_no_part_of_a_thought_that_its_prompt_has(open_codec, template, thinks):
    codec = open_codec(template, chat_template_kwargs={"enable_thinking": thinks})
    fields = {"reasoning_content": "T"} if thinks else {}
    messages = [user("Q"), assistant("", tool_calls=[CALL], **fields), RESULT, assistant("A", **fields)]
    thought = "T\n<channel|>" * thinks
    assert [codec.spell(reply) for _, reply in calls_of(rows_of(codec, messages, TOOLS))] == [
        "<|channel>thought\n" * thinks + thought + "<|tool_call>call:look{a:1}<tool_call|><|tool_response>",
        thought + "A<turn|>",
    ]
