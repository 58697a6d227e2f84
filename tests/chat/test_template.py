"""What a row gives the chat template is shown to the model, or refused."""

import json

import pytest

from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import check_lengths, lengths
from megatron_grpo.data.loading import check_template_is_used
from megatron_grpo.errors import InputError
from tests.support.prompts import json_lines, message, parquet, prompt

PICKY = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FULL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
USER = message("user", "hi")


def call(**arguments):
    return {"function": {"name": "sail", "arguments": arguments}}


def tool(**properties):
    return {"type": "function", "function": {"name": "sail", "description": "Go.", "parameters": properties}}


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        (message("developer", "hi"), r"message 1 \(role 'developer'\) out.*to the system message"),
        (message("tool", "42"), r"message 1 \(role 'tool'\)"),
        (message("assistant", "", tool_calls=[call()]), "the tool_calls of message 1"),
        (message("assistant", "a", reasoning_content="b"), "the reasoning_content of message 1"),
    ],
)
def test_what_the_template_drops_is_refused_by_name(make_codec, dropped, named):
    with pytest.raises(InputError, match=f"^a.jsonl:7: the chat template leaves {named}"):
        make_codec(PICKY).render(prompt([dropped, USER]))


def test_a_dropped_message_is_found_in_a_set_too_large_to_tokenize(read, make_codec, monkeypatch):
    monkeypatch.setattr(lengths, "_EXACT_ROWS", 0)
    data = read("a.jsonl", json_lines([{"prompt": [USER]}, {"prompt": [message("developer", "a"), USER]}]))
    with pytest.raises(InputError, match=r"a.jsonl:2: .*'developer'"):
        check_lengths(data, make_codec(PICKY), DataConfig(), 1000)


def test_a_developer_message_is_shown_where_the_template_can(make_codec):
    assert make_codec(FULL).render(prompt([message("developer", "a"), USER])) == "[developer]a[user]hi"


def test_reasoning_that_a_thinking_template_drops_from_earlier_turns_is_said_once(read, make_codec, caplog):
    data = read("a.jsonl", json_lines([{"prompt": [USER, message("assistant", "a", reasoning_content="b"), USER]}] * 2))
    check_lengths(data, make_codec(THINKING), DataConfig(), 1000)
    assert caplog.text.count("drops reasoning_content from earlier turns") == 1


@pytest.mark.parametrize("exact_rows", [0, 10])
@pytest.mark.parametrize(("thought", "cuts", "warnings"), [("b\n", True, 1), ("b", False, 0), ("\n", True, 0)])
def test_a_think_block_that_is_cut_out_of_a_message_is_said_once(
    read, make_codec, caplog, monkeypatch, exact_rows, thought, cuts, warnings
):
    monkeypatch.setattr(lengths, "_EXACT_ROWS", exact_rows)
    answers = ["a", *[f"<think>{thought}</think>a"] * 2]
    data = read("a.jsonl", json_lines([{"prompt": [USER, message("assistant", text), USER]} for text in answers]))
    template = PICKY.replace("m.content", "m.content.split('</think>')[-1]") if cuts else PICKY
    check_lengths(data, make_codec(template), DataConfig(), 1000)
    assert caplog.text.count("a.jsonl:2: the chat template drops the think block of message 2") == warnings


@pytest.mark.parametrize("written", [[tool()], json.dumps([tool()]), [json.dumps(tool())]])
def test_a_tools_column_is_rendered_or_refused(read, make_codec, written):
    row = read("a.jsonl", json_lines([{"prompt": [USER], "Tools": written}])).train[0]
    assert make_codec(FULL).render(row) == f"{json.dumps([tool()])}[user]hi"
    assert row.columns["tools"] == written
    with pytest.raises(InputError, match=r"a.jsonl:1: the chat template leaves the tools out.*data.tools_key=null"):
        make_codec(PICKY).render(row)


@pytest.mark.parametrize(
    ("text", "tools", "settings"),
    [
        ("hi", ["hammer", "saw"], {}),
        ("hi", [{"name": "saw", "price": 3}], {}),
        ("hi", [], {}),
        ("hi", [tool()], {"tools_key": None}),
        (f"Use {json.dumps(tool())}", [tool()], {}),
    ],
)
def test_a_tools_column_that_is_not_for_the_template_changes_no_prompt(read, make_codec, text, tools, settings):
    row = read("a.jsonl", json_lines([{"prompt": [message("user", text)], "tools": tools}]), **settings).train[0]
    assert make_codec(PICKY).render(row) == f"[user]{text}[assistant]"


def test_parquet_gives_the_tools_and_calls_that_json_lines_gives(read, make_codec):
    rows = [
        {"prompt": [USER, message("assistant", "", tool_calls=[call(**values)]), USER], "tools": [tool(**values)]}
        for values in ({"port": "Hull"}, {"a": 1})
    ]
    codec = make_codec(FULL)
    expected = [codec.render(row) for row in read("a.jsonl", json_lines(rows)).train]
    assert [codec.render(row) for row in read("a.parquet", parquet(rows)).train] == expected
    assert expected[0].count('{"port": "Hull"}') == 2


def test_template_variables_that_have_no_effect_are_refused_or_said(read, make_codec, caplog):
    data = read("a.jsonl", '{"prompt": "hi"}')
    with pytest.raises(InputError, match=r"chat_template_kwargs would have no effect on data.train"):
        check_template_is_used(data, DataConfig(chat_template_kwargs={"opening": ""}))
    with pytest.raises(InputError, match=r"never reads data.chat_template_kwargs.openning; did you mean opening\?"):
        make_codec(THINKING, chat_template_kwargs={"openning": ""}).render(prompt([USER]))
    check_lengths(data, make_codec(PICKY, chat_template=True, chat_template_kwargs={"mood": 1}), DataConfig(), 100)
    assert "never reads data.chat_template_kwargs.mood, so it has no effect" in caplog.text


@pytest.mark.parametrize(
    ("opening", "begun", "prefix", "expected"),
    [
        ("<think>\n", None, "<think>", "<think>"),
        ("<think>\n", None, "Well.\n<think>", "Well.\n<think>"),
        ("<think>\n\n</think>\n\n", None, "<think>\n", "<think>\n"),
        ("[THINK]", None, "[THINK]So", "[THINK]So"),
        ("", "<think>", None, "<think>"),
        ("", "<think>\nSo", " then", "<think>\nSo then"),
        ("<think>\n", None, "So", "<think>\nSo"),
        ("", "So", None, "<think>\n\n</think>\n\nSo"),
    ],
)
def test_a_prefill_and_the_template_open_one_think_block_between_them(make_codec, opening, begun, prefix, expected):
    codec = make_codec(THINKING, chat_template_kwargs={"opening": opening}, assistant_prefix=prefix)
    messages = [USER] if begun is None else [USER, message("assistant", begun)]
    assert codec.render(prompt(messages)) == f"[user]hi[assistant]{expected}"


def test_a_think_block_opened_by_both_the_row_and_the_config_is_refused(make_codec):
    with pytest.raises(InputError, match=r"both the final assistant message and data.assistant_prefix open <think>"):
        make_codec(assistant_prefix="<think>").render(prompt([USER, message("assistant", "<think>")]))


def test_a_broken_tool_among_good_ones_is_refused_with_its_line(read):
    with pytest.raises(InputError, match=r"a.jsonl:1: a tool needs a name.*unlike 'saw'"):
        read("a.jsonl", json_lines([{"prompt": [USER], "tools": [tool(), "saw"]}]))
