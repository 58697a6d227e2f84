"""The real `openai` client against the endpoint, around a scripted model. The agents are in clients.py."""

import asyncio
import inspect
import json
import tracemalloc

import pytest

from megatron_grpo.agents.endpoint.chat_completions import ChatCompletions
from megatron_grpo.agents.endpoint.request import RequestError
from megatron_grpo.engines.base import SampleError
from megatron_grpo.records import AGENT, AgentCounts
from tests.support.agents import clients
from tests.support.agents.stage import Script, call, staged, trained

NAMES = [name for name, _ in inspect.getmembers(clients, inspect.isfunction)]


def open_stage(folder, **agent):
    agent |= {"function": "tests.support.agents.clients:dispatch", "max_turns": 4, "max_context_tokens": 2000}
    return staged(folder, agent, [{"prompt": name, "note": str(folder / "key")} for name in NAMES])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with open_stage(tmp_path_factory.mktemp("endpoint")) as stage:
        yield stage


@pytest.fixture
def play(stage):
    def play(name, *replies, **settings):
        attempt, script = stage.play(*replies or ["the end"], row=NAMES.index(name), **settings)
        assert attempt.failures == {}
        assert sorted(trained(attempt)) == sorted(script.sampled)
        return attempt, script

    return play


@pytest.mark.parametrize("name", ["uses_a_tool", "streams"])
def test_a_tool_call_that_comes_back_from_the_client_continues_its_row(play, name):
    attempt, script = play(name, call("add", '{"b":2,"a":1}'), "It is 3.")
    assert (attempt.reward, len(attempt.rows), attempt.counts) == (1, 1, AgentCounts(2, 1, 0))
    assert [(m["role"], m["content"]) for m in attempt.messages] == [
        ("assistant", ""),
        ("tool", "3"),
        ("assistant", "It is 3."),
    ]
    assert '{"b":2,"a":1}' in script.seen()


def test_stop_and_max_tokens_end_a_call_but_not_the_episode(play):
    attempt, script = play("limits_itself", "the end Observation: made up")
    assert [request.sampling.max_new_tokens for request in script.requests] == [300, 3, 300]
    assert (attempt.reward, [row.finish_reason for row in attempt.rows]) == (None, ["stop"])


def test_each_of_n_choices_is_a_turn_and_the_chosen_one_is_continued(play):
    attempt, script = play("branches", "one", "two", "three")
    assert [row.text[:3] for row in attempt.rows] == ["one", "two"]
    assert [len(row.sampled_spans) for row in attempt.rows] == [1, 2]
    assert len({request.seed for request in script.requests}) == attempt.counts.turns == 3


def test_overlapping_calls_have_seeds_that_do_not_depend_on_their_order(play):
    seeds = [
        {r.seed: r.prompt_ids for r in play("asks_at_once", seconds=0.2, seed=seed)[1].requests} for seed in (1, 1, 2)
    ]
    assert len(seeds[0]) == 3
    assert seeds[0] == seeds[1]
    assert not seeds[0].keys() & seeds[2].keys()


def test_a_call_that_is_abandoned_is_not_trained_and_costs_no_turn(play):
    attempt, script = play("abandons", seconds=1.0)
    assert (attempt.counts.turns, len(script.completions), attempt.rows[0].finish_reason) == (1, 1, "stop")
    assert len(script.requests) > 1 == len({request.seed for request in script.requests})


@pytest.mark.parametrize("name", ["retries_too_late", "asks_again_and_retries_too_late"])
def test_the_retry_of_a_call_that_was_answered_gets_that_answer(play, name):
    attempt, script = play(name, seconds=1.0)
    assert (attempt.reward, len(script.completions)) == (1, 1)


def test_the_clients_own_retry_after_a_timeout_is_trained_once(stage):
    script, requests = Script(stage.codec, "Yes."), []

    async def slow_at_first(request):
        requests.append(request)
        await asyncio.sleep(60 * (len(requests) == 1))
        return await script(request)

    attempt = stage.loop.run(stage.episode(slow_at_first, NAMES.index("times_out_once")))
    assert (attempt.failures, attempt.counts.turns, trained(attempt)) == ({}, 1, script.sampled)
    assert requests == script.requests * 2


def test_an_agent_that_abandons_every_call_fails(stage):
    attempt, _ = stage.play("Yes.", row=NAMES.index("gives_up_forever"), seconds=60)
    assert attempt.failures == {AGENT: "it abandoned 12 calls in a row; give its client a longer timeout"}


def test_sampling_settings_are_overridden_and_said_once(play, caplog):
    for _ in range(2):
        _, script = play("biases")
    assert {(request.sampling.temperature, request.sampling.top_p) for request in script.requests} == {(1.0, 1.0)}
    (warning,) = caplog.messages
    assert warning.startswith("the agent's seed, temperature, top_p: overridden")


def test_errors_have_openais_form_and_an_agent_that_recovers_is_not_truncated(play):
    attempt, _ = play("errs")
    assert (attempt.reward, attempt.counts.turns, attempt.rows[-1].finish_reason) == (1, 1, "stop")


@pytest.mark.parametrize("name", ["never_stops", "wraps_the_refusal", "retries_every_error"])
def test_an_agent_that_runs_out_of_turns_is_truncated_and_not_failed(play, name):
    attempt, _ = play(name)
    assert (attempt.reward, attempt.counts.turns, attempt.rows[-1].finish_reason) == (None, 4, "length")
    assert attempt.is_unfinished


def test_a_request_that_is_too_large_to_read_has_run_out_of_context(play):
    attempt, _ = play("sends_a_huge_result")
    assert (attempt.reward, attempt.is_unfinished, attempt.rows[-1].finish_reason) == (None, True, "length")


def test_an_agent_may_go_on_with_less_than_was_refused(play):
    attempt, _ = play("shortens_what_was_refused")
    assert (attempt.reward, attempt.is_unfinished) == (1, False)


def test_a_response_format_is_shown_in_the_prompt(play, caplog):
    attempt, script = play("asks_for_a_schema", '{"is_guilty": true}')
    assert (attempt.reward, caplog.messages) == (1, [])
    assert '"is_guilty": {"title": "Is Guilty", "type": "boolean"}' in script.seen()


def test_a_reply_that_the_client_cannot_parse_by_its_schema_leaves_the_episode_to_be_scored(play):
    attempt, _ = play("asks_for_a_schema", "Guilty.")
    assert (attempt.reward, attempt.is_unfinished, attempt.rows[-1].finish_reason) == (None, True, "stop")


def test_results_are_shown_in_the_order_of_their_calls(play):
    _, script = play("answers_out_of_order", call("add", '{"a": 1}') + call("add", '{"a": 2}'), "Done.")
    assert script.seen().index('for {"a": 1}') < script.seen().index('for {"a": 2}')


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [{}] * 2_000_000}, "messages: List should have at most 32768"),
        ({"messages": [{"role": "x" * 150}] * 30_000}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "tool_calls": [0] * 2_000_000}]}, "messages.0.tool_calls"),
        ({"messages": [{}], "tools": [0] * 2_000_000}, "tools"),
        ({"messages": [{}], "stop": [0] * 2_000_000}, "stop"),
        (dict.fromkeys(range(500_000), 0), "over 256 fields"),
    ],
    ids=["many", "invalid", "calls", "tools", "stop", "fields"],
)
def test_a_large_invalid_request_is_refused_at_its_first_fault(body, cause):
    sent = json.dumps(body).encode()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=cause):
            ChatCompletions().read(sent)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(sent)
    finally:
        tracemalloc.stop()


def test_a_refusal_counts_although_an_earlier_call_ends_after_it(play):
    attempt, _ = play("overflows_beside_another_call", seconds=2.5)
    assert (attempt.reward, attempt.rows[-1].finish_reason) == (None, "length")


def test_another_error_after_a_limit_is_not_swallowed_and_names_the_agents_own_line(play):
    attempt, _ = play("errs_after_a_limit")
    assert attempt.rows[-1].finish_reason == "length"
    assert attempt.reward.startswith("after max_turns_exceeded: JSONDecodeError: ")
    assert "(clients.py:" in attempt.reward


def test_the_cause_in_a_task_group_is_the_tasks_own_in_text_that_a_file_can_hold(stage):
    attempt, _ = stage.play("Yes.", row=NAMES.index("raises_in_a_task"))
    assert attempt.failures[AGENT].startswith("OSError: caf? (clients.py:")


def test_a_key_dies_with_its_episode(play):
    assert [play("tries_the_last_key")[0].counts.turns for _ in range(2)] == [1, 1]


def test_a_broken_agent_costs_its_own_episode_and_waiting_for_the_model_is_not_its_time(tmp_path):
    names = ["raises", "crashes", "hangs", "stays_silent", "returns_its_answer", "asks_once"]
    with open_stage(tmp_path, timeout=4) as stage:
        scripts = [Script(stage.codec, "Yes.", seconds=5 * (name == "asks_once")) for name in names]
        *broken, odd, patient = stage.play_all(map(stage.episode, scripts, map(NAMES.index, names)))
    causes = [
        "RuntimeError: no luck (clients.py:",
        "ended its process (exit code 4)",
        "timed out after 4 s",
        "it never",
    ]
    assert [attempt.failures[AGENT][: len(cause)] for attempt, cause in zip(broken, causes, strict=True)] == causes
    assert odd.reward.startswith("returned 'Yes.', which is not a number")
    assert (patient.reward, patient.failures, scripts[-1].requests[0].seed) == (1, {}, 7)


def test_what_the_engine_raises_is_not_blamed_on_the_agent(stage):
    async def lost(request):
        raise SampleError("the server died")

    with pytest.raises(SampleError, match="the server died"):
        stage.loop.run(stage.episode(lost, NAMES.index("asks_once")))


def test_smolagents_is_trained_as_it_is(tmp_path):
    agent = {"function": "megatron_grpo.examples.smolagents_agent:solve"}
    with staged(tmp_path, agent, [{"prompt": "What is 6 * 7?", "answer": "42"}]) as stage:
        attempt, script = stage.play(call("multiply", '{"a": 6, "b": 7}'), call("final_answer", '{"answer": "42"}'))
    assert (attempt.failures, attempt.reward, attempt.counts) == ({}, 1, AgentCounts(2, 2, 0))
    assert "Observation:\n42" in script.seen()
    assert trained(attempt) == script.sampled
