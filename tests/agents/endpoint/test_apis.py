"""Responses and Messages beside chat completions, around a scripted model. The agents are in apis.py."""

import json
import tracemalloc

import pytest

from megatron_grpo.agents.endpoint.anthropic_messages import AnthropicMessages
from megatron_grpo.agents.endpoint.request import RequestError
from megatron_grpo.agents.endpoint.responses import Responses
from megatron_grpo.records import AgentCounts
from tests.support.agents.stage import Script, call, staged, trained

CONVERSATIONS = [
    *(f"responses {variant}" for variant in ("", "streamed", "chained", "referenced", "interleaved")),
    *("messages", "messages streamed"),
]
HABITS = ["cut_off", "parse", "retry", "err", "roles"]
OTHERS = [f"{api}_{habit}" for api in ("responses", "messages") for habit in HABITS]
AGENTS = ["chat", "responses_branch", "messages_runner", *CONVERSATIONS, *OTHERS]
TWO_CALLS = "<think>\nthe sum\n</think>\n\nAt once.\n" + "\n".join([call("add", '{"a":1}'), call("add", '{"a":"é"}')])
ONLY_A_CALL = "<think>\n\n</think>\n\n" + call("add")
DONE = "<think>\nenough\n</think>\n\nDone."


def each(*names):
    """Only `make test-clients` has Anthropic's client."""
    cases = [pytest.param(name, marks=[pytest.mark.clients] * name.startswith("messages")) for name in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    agent = {"function": "tests.support.agents.apis:dispatch", "max_turns": 3, "max_context_tokens": 4000}
    with staged(tmp_path_factory.mktemp("apis"), agent, [{"prompt": name} for name in AGENTS], "qwen3") as stage:
        yield stage


@pytest.fixture
def play(stage):
    def play(name, *replies):
        attempt, script = stage.play(*replies or [DONE], row=AGENTS.index(name))
        assert (attempt.failures, trained(attempt)) == ({}, script.sampled)
        return attempt, script

    return play


@each(*CONVERSATIONS)
def test_a_conversation_with_thinking_and_several_calls_is_the_one_row_that_chat_completions_give(play, name, caplog):
    (expected, expected_script), (attempt, script) = (play(x, TWO_CALLS, ONLY_A_CALL, DONE) for x in ("chat", name))
    assert (expected.reward, attempt.reward, len(attempt.rows), attempt.counts) == (1, 1, 1, AgentCounts(3, 3, 0))
    assert (script.requests, attempt.messages) == (expected_script.requests, expected.messages)
    assert attempt.rows[0].completion_ids.tolist() == expected.rows[0].completion_ids.tolist()
    assert caplog.messages == []


@each("responses ", "responses streamed", "messages", "messages streamed")
def test_an_agent_that_runs_out_of_turns_is_truncated_and_not_failed(play, name):
    attempt, _ = play(name, TWO_CALLS)
    assert (attempt.reward, attempt.is_unfinished, attempt.rows[-1].finish_reason) == (None, True, "length")


@each("messages_runner")
def test_the_model_sees_the_whole_conversation_under_anthropics_tool_runner(play, name):
    attempt, script = play(name, TWO_CALLS, DONE)
    assert (attempt.reward, len(attempt.rows), attempt.counts.turns) == (1, 1, 2)
    assert all(words in script.seen() for words in ("Be brief.", "At once.", "got é"))


def test_a_response_can_be_continued_twice_and_its_instructions_are_not_kept(play):
    _, script = play("responses_branch")
    seen = [[word for word in ("Only", "One.", "Done.", "Two.", "Three.") if word in script.seen(n)] for n in range(3)]
    assert seen == [["Only", "One."], ["One.", "Done.", "Two."], ["One.", "Done.", "Three."]]


def test_a_client_that_raises_at_a_stream_that_was_cut_off_leaves_the_episode_to_be_scored(play):
    attempt, _ = play("responses_cut_off")
    assert (attempt.reward, attempt.is_unfinished, attempt.counts.turns) == (None, True, 2)


@each("messages_cut_off")
def test_max_tokens_and_stop_sequences_end_a_message(play, name):
    assert play(name)[0].reward == 1


@each("responses_parse", "messages_parse")
def test_a_schema_is_shown_and_a_reply_that_misses_it_is_left_to_be_scored(play, name, caplog):
    attempt, script = play(name, '{"is_guilty": true}')
    assert (attempt.reward, caplog.messages) == (1, [])
    assert '"is_guilty": {' in script.seen()
    attempt, _ = play(name, "Guilty.")
    assert (attempt.reward, attempt.is_unfinished) == (None, True)


@each("responses_retry", "messages_retry", "responses_err", "messages_err")
def test_a_retry_or_a_refusal_in_the_apis_own_form_costs_no_turn(play, name):
    attempt, _ = play(name)
    assert (attempt.reward, attempt.counts.turns, attempt.is_unfinished) == (1, 1, False)


@each("responses_roles", "messages_roles")
def test_a_result_names_a_role_and_the_id_that_the_client_saw(stage, name):
    attempts = stage.loop.run(stage.roles(Script(stage.codec, DONE), AGENTS.index(name)))
    assert [(attempt.role, attempt.reward) for attempt in attempts] == [("player", 1.5), ("judge", None)]


CALL = {"type": "function_call", "call_id": "a", "name": "b"}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


@pytest.mark.parametrize(
    ("api", "body", "cause"),
    [
        (Responses, {"input": [0] * 200_000}, "input: List should have at most 32768"),
        (Responses, {"input": [{"role": "x" * 150}] * 3000}, "input.0.role"),
        (Responses, {"input": [CALL] * 30_000}, "input.1024: a reply may have 1024 calls"),
        (AnthropicMessages, {"messages": [{"role": "user", "content": [0] * 200_000}]}, "messages.0.content: List"),
        (AnthropicMessages, {"messages": [{"role": "user", "content": [RESULT] * 2000}] * 17}, "over 32768 messages"),
        (AnthropicMessages, {"messages": [{}], "system": [0] * 200_000}, "system: .* not int"),
    ],
    ids=["items", "invalid", "calls", "blocks", "results", "system"],
)
def test_a_large_invalid_request_is_refused_at_its_first_fault(api, body, cause):
    sent = json.dumps(body).encode()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=cause):
            api().read(sent)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(sent)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("api", [Responses, AnthropicMessages])
def test_tools_and_calls_in_the_form_of_chat_completions_are_refused_by_name(api):
    nested = [{"type": "function", "function": {"name": "add"}}]
    for message, tools, cause in [({}, nested, "not under `function`"), ({"tool_calls": nested}, [], "0.tool_calls")]:
        body = {api.messages_field: [{"role": "assistant", "content": "."} | message], "tools": tools}
        with pytest.raises(RequestError, match=cause):
            api().read(json.dumps(body).encode())


@pytest.mark.parametrize("api", [Responses, AnthropicMessages])
def test_messages_that_were_sent_before_are_not_read_again(api):
    reader, sent = api(), [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
    first, second = (reader.read(json.dumps({api.messages_field: sent[:n]}).encode()).messages for n in (1, 3))
    assert (second, second[0] is first[0]) == (sent, True)
