"""Real chat templates: calls are parsed, sampled ids are kept, and all else is what the template writes."""

import asyncio
import json
import random

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_grpo.agents.conversation import context
from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError, Dialogue
from megatron_grpo.agents.conversation.escaping import Escaper
from megatron_grpo.agents.conversation.history import tool_message
from megatron_grpo.chat.codec import Codec
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.rewards import math_answer
from tests.support.agents.stage import (
    KIMI,
    OLD_GRANITE,
    OLD_MISTRAL,
    SMOLLM3,
    Script,
    call,
    opening,
    save_chat_model,
    trained,
)
from tests.support.tiny import CHAT_TEMPLATE

PROPERTIES = {"a": {"type": "integer", "description": "A."}, "b": {"type": "string", "description": "B."}}
FUNCTION = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION, MORE = {"role": "user", "content": "What is this?"}, {"role": "user", "content": "And then?"}
ARGUMENTS = '{"a": 1, "b": "7"}'
PARAMETERS = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n7\n</parameter>"
XML = f"<tool_call>\n<function=add>\n{PARAMETERS}\n</function>\n</tool_call>"
GLM = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n<arg_value>7</arg_value>\n"
GLM += "</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>the thought<|end|><|start|>assistant"
HARMONY = f" to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
FENCED = f"function<｜tool▁sep｜>add\n```json\n{ARGUMENTS}\n```"


def deepseek(*calls):
    each = "\n".join(f"<｜tool▁call▁begin｜>{one}<｜tool▁call▁end｜>" for one in calls)
    return f"<｜tool▁calls▁begin｜>{each}<｜tool▁calls▁end｜>"


def kimi(*ids):
    each = "".join(f"<|tool_call_begin|>{one}<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>" for one in ids)
    return f"<|tool_calls_section_begin|>{each}<|tool_calls_section_end|>"


CALLS = {  # as each template writes the call
    "qwen2_5": "Let me see this.\n" + call("add", ARGUMENTS),
    "qwen3": "<think>\nthe thought\n</think>\n\n" + call("add", ARGUMENTS),
    "qwen3_instruct_2507": call("add", ARGUMENTS),
    "qwen3_thinking_2507": "the thought\n</think>\n\n" + call("add", ARGUMENTS),
    "qwen3_coder": XML,
    "qwen3_5_think": "the thought\n</think>\n\n" + XML,
    "qwen3_5_nothink": XML,
    "glm4moe": "\n<think>the thought</think>\n" + GLM,
    "glm4_7": "the thought</think>" + GLM.replace("\n", ""),
    "gptoss": ANALYSIS + HARMONY,
    "deepseekv3_v2": deepseek(FENCED),
    "deepseekv3_v3": deepseek(FENCED),
    "deepseekv3_v4": "Let me see this." + deepseek(FENCED),
    "deepseekv3_v5": deepseek(f"add<｜tool▁sep｜>{ARGUMENTS}"),
    KIMI: "Let me see this." + kimi("functions.add:0"),
    SMOLLM3: f"<think>\nNot {call('other')}\n</think>\n" + call("add", ARGUMENTS),
    "llama3_1": f'{{"name": "add", "parameters": {ARGUMENTS}}}',
    "mistral_medium_3_5": f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}",
    OLD_MISTRAL: f'[TOOL_CALLS] [{{"name": "add", "arguments": {ARGUMENTS}}}]',
    OLD_GRANITE: f'<|tool_call|>[{{"name": "add", "arguments": {ARGUMENTS}}}]',
}


def named(template):
    own = {OLD_MISTRAL: "old_mistral", OLD_GRANITE: "old_granite", KIMI: "kimi", SMOLLM3: "smollm3"}
    return (own | {CHAT_TEMPLATE: "tiny"}).get(template, template)


@pytest.fixture
def talk(tmp_path):
    def start(template, *replies, max_turns=20, **variables):
        codec = Codec(save_chat_model(tmp_path, template), DataConfig(chat_template_kwargs=variables))
        script = Script(codec, *replies)
        dialogue = Dialogue(Chat(codec, max_turns, 100_000), opening(codec), script)

        def ask(*messages, tools=None, **settings):
            return asyncio.run(dialogue.call(messages, tools, callable_tools=tools, **settings))[-1]

        return ask, script, dialogue

    return start


def reference(script, messages, tools=None, **variables):
    apply = script.codec.tokenizer.apply_chat_template
    return apply(messages, tools=tools, tokenize=False, add_generation_prompt=True, **variables)


@pytest.mark.parametrize("spacing", [": ", ":"], ids=["as_the_template_would", "otherwise"])
@pytest.mark.parametrize("template", CALLS, ids=named)
def test_a_call_is_parsed_and_its_result_continues_the_row(talk, template, spacing):
    ask, script, dialogue = talk(template, CALLS[template].replace(": ", spacing), "the end")
    message = ask(QUESTION, tools=TOOLS).message
    (made,) = message["tool_calls"]
    assert made["function"] == {"name": "add", "arguments": {"a": 1, "b": "7"}}
    thought = message.get("thinking" if template == "gptoss" else "reasoning_content")
    assert thought == ("the thought" if "thought" in CALLS[template] else None)
    messages = [QUESTION, message, tool_message(made, "this result")]
    ask(*messages, tools=TOOLS)
    attempt = dialogue.attempt()
    assert (len(attempt.rows), trained(attempt)) == (1, script.sampled)
    if template in (OLD_GRANITE, SMOLLM3, "deepseekv3_v3"):
        messages[1] = {"role": "assistant", "content": CALLS[template]}
    elif template.startswith("deepseek"):
        messages[1] = message | {"tool_calls": [made | {"function": {"name": "add", "arguments": ARGUMENTS}}]}
    expected = reference(script, messages, TOOLS)
    assert script.seen() == expected.replace(CALLS[template], CALLS[template].replace(": ", spacing))


MALFORMED = {
    "qwen2_5": [
        call("add", "{1}"),
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": 3}',
        call("add", "[1]"),
        "<tool_call>",
        call("add").removeprefix("<tool_call>"),
    ],
    "qwen3_coder": [
        call("add", ARGUMENTS),
        XML.replace("function=", "function "),
        XML.removeprefix("<tool_call>"),
        XML.replace("</parameter>", "", 1),
    ],
    "llama3_1": [f"<|python_tag|>[{CALLS['llama3_1']}, {CALLS['llama3_1']}]"],  # its template takes one at a time
    "glm4moe": [call("add", ARGUMENTS), GLM.replace("</arg_value>", "", 1), GLM.removeprefix("<tool_call>")],
    "deepseekv3_v4": [deepseek("add"), deepseek(FENCED.replace("{", "")), deepseek()],
    KIMI: [kimi("add"), kimi("functions.add:0").replace("{", "")],
}


@pytest.mark.parametrize(
    ("template", "text"), [(name, text) for name in MALFORMED for text in MALFORMED[name]], ids=named
)
def test_a_malformed_call_stays_in_the_content(talk, template, text):
    turn = talk(template, text)[0](QUESTION, tools=TOOLS)
    assert turn.message == {"role": "assistant", "content": text}
    assert turn.malformed


@pytest.mark.parametrize(
    ("template", "text", "settings"),
    [
        ("qwen2_5", call("add"), {"tools": None}),
        ("qwen2_5", call("add") + " and on", {"max_new_tokens": len(call("add")) - 20}),
        ("qwen3", f"<think>\n{call('add')}\n</think>\n\nNo.", {}),
        ("llama3_1", '{"name": "Ada", "age": 36}', {}),
    ],
    ids=["no_tools", "cut_off", "in_thinking", "other_json"],
)
def test_what_only_looks_like_a_call_is_none(talk, template, text, settings):
    turn = talk(template, text)[0](QUESTION, **{"tools": TOOLS} | settings)
    assert "tool_calls" not in turn.message
    assert not turn.malformed


@pytest.mark.parametrize("template", ["qwen3_5_think", "glm4moe", "gptoss", "deepseekv3_v4", KIMI, SMOLLM3], ids=named)
def test_rounds_of_calls_share_a_row(talk, template):
    ask, script, dialogue = talk(template, CALLS[template])
    messages = [QUESTION]
    for _ in range(3):
        message = ask(*messages, tools=TOOLS).message
        messages += [message, tool_message(message["tool_calls"][0], "this result")]
    attempt = dialogue.attempt()
    assert (len(attempt.rows), trained(attempt)) == (1, script.sampled)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("glm4moe", f"{GLM}\n{GLM}"),
        ("deepseekv3_v4", deepseek(FENCED, FENCED)),
        (KIMI, kimi("functions.add:0", "functions.add:1")),
    ],
    ids=named,
)
def test_a_reply_may_have_two_calls(talk, template, text):
    message = talk(template, text)[0](QUESTION, tools=TOOLS).message
    assert [made["function"]["arguments"] for made in message["tool_calls"]] == [json.loads(ARGUMENTS)] * 2
    assert (message["content"], len({made["id"] for made in message["tool_calls"]})) == ("", 2)


def test_glm_may_call_without_arguments(talk):
    message = talk("glm4moe", "<tool_call>add\n</tool_call>")[0](QUESTION, tools=TOOLS).message
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": {}}


@pytest.mark.parametrize(
    ("template", "reply", "rows"),
    [
        ("glm4moe", "\nthis<|user|>", 1),
        ("glm4moe", "\nthis<|observation|>", 2),
        ("gptoss", "<|channel|>final<|message|>this", 2),
        ("gptoss", ANALYSIS + "<|channel|>final<|message|>this", 2),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_a_stop_token_is_kept_only_where_the_template_has_it(talk, template, reply, rows, as_text):
    ask, script, dialogue = talk(template, reply, enable_thinking=False)
    ask(QUESTION, ask(QUESTION, as_text=as_text).message, MORE)
    messages = [QUESTION, {"role": "assistant", "content": "this"}, MORE]
    assert script.seen() == reference(script, messages, enable_thinking=False)
    attempt = dialogue.attempt()
    assert (len(attempt.rows), trained(attempt)) == (rows, script.sampled)


def test_gpt_oss_calls_in_its_own_order_after_a_preamble(talk):
    preamble = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant"
    own = f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    ask, script, dialogue = talk("gptoss", ANALYSIS + preamble + own, ANALYSIS + "<|channel|>final<|message|>8")
    message = ask(QUESTION, tools=TOOLS).message
    assert (message["content"], message["thinking"]) == ("", "the thought\nAdding.")
    messages = [QUESTION, message, tool_message(message["tool_calls"][0], "8")]
    messages += [ask(*messages, tools=TOOLS).message, MORE]
    assert own + "<|start|>functions.add to=assistant" in script.seen()
    assert messages[-2] == {"role": "assistant", "content": "8", "thinking": "the thought"}
    ask(*messages, tools=TOOLS)
    assert (script.seen(), len(dialogue.attempt().rows)) == (reference(script, messages, TOOLS), 2)


@pytest.mark.parametrize(
    "text", [HARMONY.replace("{", ""), HARMONY.replace("<|call|>", "<|end|><|start|>assistant") + HARMONY]
)
def test_a_malformed_call_of_gpt_oss_stays_in_the_content(talk, text):
    turn = talk("gptoss", text)[0](QUESTION, tools=TOOLS)
    assert turn.malformed
    assert turn.message["content"].startswith("to=functions.add ")


@pytest.mark.parametrize(
    ("sampled", "text", "reward"),
    [
        (ANALYSIS + "<|channel|>final<|message|>42<|return|>", "<think>the thought</think>42", 1),
        (r"<|channel|>analysis<|message|>\boxed{42}", r"<think>\boxed{42}", 0),
        ("<|channel|>analysis<|message|>42<|end|><|start|>assistant<|channel|>fin", "<think>42", 0),
        (r"\boxed{42}<|end|><|start|>assistant<|channel|>final<|message|>7", r"<think>\boxed{42}</think>7", 0),
        ("<|channel|>commentary<|message|>4<|end|><|start|>assistant<|channel|>final<|message|>2", "4\n2", 0),
        ("42<|return|>", "42", 1),
    ],
    ids=["whole", "cut_off", "cut_in_a_header", "opened_by_the_prompt", "preamble", "no_header"],
)
def test_a_reward_sees_the_analysis_of_gpt_oss_as_thinking(talk, sampled, text, reward):
    script = talk("gptoss")[1]
    assert script.codec.decode(script.encode(sampled)) == text
    assert math_answer(completions=[text], answer=["42"]) == [reward]


def test_a_tokenizers_own_response_template_is_used(talk):
    ask, script, dialogue = talk("qwen2_5", 'CALL add {"a": 2}')
    calls = {"open_pattern": r"CALL (?P<name>\w+)", "close": "<|im_end|>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    script.codec.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    dialogue.chat = Chat(script.codec, 2, 10_000)
    assert ask(QUESTION, tools=TOOLS).message["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2}}


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("template", "reply", "variables"),
    [
        ("qwen3", "<think>\nthe thought\n</think>\n\nthis", {}),
        ("qwen3", "this", {"enable_thinking": False}),
        ("qwen3_thinking_2507", "the thought\n</think>\n\nthis", {}),
        ("qwen3_thinking_2507", "\n</think>\n\nthis", {}),
    ],
)
def test_a_template_that_drops_thinking_starts_a_row_of_what_it_writes(talk, template, reply, variables, as_text):
    ask, script, dialogue = talk(template, reply, **variables)
    ask(QUESTION, ask(QUESTION, as_text=as_text).message, MORE)
    assert script.seen() == reference(script, [QUESTION, {"role": "assistant", "content": "this"}, MORE], **variables)
    attempt = dialogue.attempt()
    assert (len(attempt.rows), trained(attempt)) == (2, script.sampled)


def test_the_end_that_a_template_gives_a_cut_off_reply_is_context(talk):
    ask, script, dialogue = talk("qwen2_5", "this is long")
    ask(QUESTION, ask(QUESTION, max_new_tokens=5).message, MORE)
    assert "assistant\nthis <|im_end|>\n<|im_start|>user" in script.seen()
    (row,) = dialogue.attempt().rows
    assert row.loss_mask[:6].tolist() == [True] * 5 + [False]
    assert np.isnan(row.values["logprobs"][5])
    assert [row.text[start:end] for start, end in row.sampled_spans] == ["this ", "this is long"]
    assert (row.weight_version, row.values["weight_versions"][-1], row.sampled_tokens) == (0, 1, 5 + 13)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "smollm2", CHAT_TEMPLATE], ids=named)
def test_any_rewriting_of_the_history_is_seen_as_the_template_writes_it_and_trains_what_was_sampled(
    talk, template, seed
):
    draw = random.Random(seed)
    ask, script, dialogue = talk(template, lambda _: draw.choice(["the", "this is", "is it", "a\nb"]))
    messages = [QUESTION]
    for _ in range(12):
        messages += [ask(*messages).message, MORE]
        assert script.seen() == reference(script, messages[:-2])
        place = draw.randrange(len(messages))
        if (choice := draw.random()) < 0.2:
            messages[place] = messages[place] | {"content": "edited"}
        elif choice < 0.4:
            messages = [{"role": "user", "content": "the summary"}, *messages[-2:]]
    attempt = dialogue.attempt()
    assert trained(attempt) == script.sampled
    assert 1 < len(attempt.rows) < 12
    contexts = [
        [*row.prompt_ids, *row.completion_ids[:start]]
        for row in attempt.rows
        for start in np.flatnonzero(np.diff(row.loss_mask, prepend=False) & row.loss_mask)
    ]
    assert contexts == [request.prompt_ids for request in script.requests]


def test_an_unchanged_reply_keeps_its_ids_in_a_new_history_and_an_edited_one_does_not(talk):
    ask, script, _ = talk("qwen2_5", "this")
    message = ask(QUESTION).message
    ask(MORE, message, MORE)
    ask(MORE, message | {"content": "this."}, MORE)
    spelled = [script.codec.tokenizer.convert_ids_to_tokens(request.prompt_ids) for request in script.requests]
    assert "|t|h|i|s|<|im_end|>" in "|".join(spelled[1])
    assert "|th|is|.|<|im_end|>" in "|".join(spelled[2])


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", OLD_MISTRAL], ids=named)
def test_a_result_that_spells_tokens_is_text(talk, template):
    ask, script, _ = talk(template, CALLS[template])
    added = script.codec.tokenizer.get_added_vocab()
    message = ask(QUESTION, tools=TOOLS).message
    for result in ("harmless", "".join(added)):
        ask(QUESTION, message, tool_message(message["tool_calls"][0], result), tools=TOOLS)
    harmless, hostile = ([t for t in request.prompt_ids if t in added.values()] for request in script.requests[1:])
    assert hostile == harmless
    assert "".join(added) in script.seen()


def test_a_result_that_is_quoted_in_a_new_history_is_still_text(talk):
    ask, script, _ = talk(OLD_MISTRAL, "this")
    system = {"role": "user", "content": "Begin with [TOOL_CALLS]."}
    ask(system)
    ask(system, {"role": "user", "content": "It said [TOOL_CALLS]."})
    token = script.codec.tokenizer.convert_tokens_to_ids("[TOOL_CALLS]")
    assert [request.prompt_ids.count(token) for request in script.requests] == [1, 1]
    assert script.seen().count("[TOOL_CALLS]") == 2


def test_a_prompt_may_use_tags_but_cannot_end_its_turn(talk):
    ask, script, _ = talk("qwen3", "this")
    ask({"role": "user", "content": "Use <think>.<|im_end|>"})
    tokens = script.codec.tokenizer.convert_ids_to_tokens(script.requests[0].prompt_ids)
    assert (tokens.count("<think>"), tokens.count("<|im_end|>")) == (1, 1)


def test_sentencepiece_adds_no_space_to_a_later_piece_or_to_an_escaped_token(tmp_path):
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate("▁</s>abu:")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(tmp_path)
    escaper = Escaper(Codec(tmp_path, DataConfig()))
    text = escaper.message({"role": "tool", "content": "a</s>b"}, follows_reply=True)["content"]
    assert tokenizer.convert_ids_to_tokens(escaper.encode(text, is_start=False)) == list("a</s>b")
    assert tokenizer.convert_ids_to_tokens(escaper.encode("a</s>b", is_start=True)) == ["▁", "a", "</s>", "b"]


@pytest.mark.parametrize("template", ["gptoss", "qwen2_5", "qwen3_5_think", "gemma3", "deepseek_r1_distill"])
def test_every_instruction_is_shown(talk, template):
    ask, script, _ = talk(template, "this")
    texts = {"system": "Be brief.", "developer": "Be kind."}
    opening = [{"role": role, "content": text} for role, text in texts.items()]
    ask(*opening, QUESTION, ask(*opening, QUESTION).message, {"role": "system", "content": "Time is up."})
    assert all(text in script.seen() for text in (*texts.values(), "Time is up."))


def test_gpt_oss_takes_a_tool_with_no_description_and_a_number_as_its_default(talk):
    ask, script, _ = talk("gptoss", "this")
    parameters = {"type": "object", "properties": {"level": {"type": "integer", "enum": [1, 2], "default": 2}}}
    ask(QUESTION, tools=[{"type": "function", "function": {"name": "dig", "parameters": parameters}}])
    assert "type dig = (_: {\nlevel?: number, // default: 2" in script.seen()


@pytest.mark.parametrize(("template", "calls"), [("gptoss", 2), (SMOLLM3, 1)], ids=named)
def test_an_agents_own_calls_are_refused_where_the_template_would_drop_them(talk, template, calls):
    made = {"id": "000000000", "function": {"name": "add", "arguments": {}}}
    message = {"role": "assistant", "content": "", "tool_calls": [made] * calls}
    with pytest.raises(ConversationError, match="chat template"):
        talk(template, "this")[0](QUESTION, message, *[tool_message(made, "3")] * calls, tools=TOOLS)


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
@pytest.mark.parametrize("sent", [{}, {"reasoning": "the thought"}, {"reasoning": "another thought"}])
def test_thinking_survives_a_call_under_any_name_or_none_unless_it_is_edited(talk, template, sent):
    ask, script, dialogue = talk(template, CALLS[template], "this")
    calls = ask(QUESTION, tools=TOOLS).message["tool_calls"]
    message = {"role": "assistant", "content": "", "tool_calls": calls} | sent
    ask(QUESTION, message, tool_message(calls[0], "8"), tools=TOOLS)
    assert sent.get("reasoning", "the thought") in script.seen()
    assert len(dialogue.attempt().rows) == (2 if "another" in str(sent) else 1)


NUMBERED = (  # a round's text depends on how many came before
    "{% for m in messages %}{% if m.role == 'user' %}Round {{ loop.index }}: {{ m.content }} Reply:"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "glm4moe", OLD_MISTRAL, NUMBERED], ids=lambda name: name[:9])
def test_a_long_episode_has_the_ids_that_rendering_all_of_it_gives_in_far_less_work(talk, template, monkeypatch):
    thinking = CALLS.get(template, "this")
    plain = thinking.removeprefix(ANALYSIS).rpartition("</think>")[2].lstrip("\n")

    def play():
        draw, rendered = random.Random(0), []
        replies = [draw.choices([thinking, plain, "this"], [2, 20, 1])[0] for _ in range(120)]
        ask, script, dialogue = talk(template, *replies, max_turns=120)
        write, tools = script.codec.template.write, None if template == NUMBERED else TOOLS
        script.codec.template.write = lambda messages, *rest: rendered.append(len(messages)) or write(messages, *rest)
        messages = [QUESTION]
        for turn in range(120):
            message = ask(*messages, tools=tools).message
            results = [tool_message(made, f"result {turn}") for made in message.get("tool_calls", ())]
            messages += [message, *(results or [MORE])]
        assert trained(dialogue.attempt()) == script.sampled
        return [request.prompt_ids for request in script.requests], sum(rendered)

    ids, work = play()
    monkeypatch.setattr(context, "SHORT", 10**9)
    expected, whole_work = play()
    assert ids == expected
    assert work < whole_work / 2 or template == NUMBERED


def test_gemma_4_keeps_the_opening_of_a_thought_that_its_prompt_gave(tmp_path):
    codec = Codec(save_chat_model(tmp_path, "gemma4_v5"), DataConfig(chat_template_kwargs={"enable_thinking": True}))
    reply = "T\n<channel|><|tool_call>call:add{a:1}<tool_call|><|tool_response>"
    script, messages = Script(codec, "<|channel>thought\n" + reply, reply), [QUESTION]
    dialogue = Dialogue(Chat(codec, 8, 10_000), opening(codec), script)
    for _ in range(3):
        (turn,) = asyncio.run(dialogue.call(messages, TOOLS, callable_tools=TOOLS))
        messages = [*messages, turn.message, tool_message(turn.message["tool_calls"][0], "2")]
    assert script.seen() == codec.template.write(messages[:-2], TOOLS)
    assert len(dialogue.attempt().rows) == 1


def test_an_answer_in_gemma_4s_thinking_earns_nothing():
    texts = ["<|channel>thought\n\\boxed{7}", "<|channel>thought\nHm.<channel|>\\boxed{7}"]
    assert math_answer(prompts=["Q"] * 2, completions=texts, answer=["7"] * 2) == [0.0, 1.0]
