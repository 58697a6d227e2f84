"""Real agent libraries against the endpoint, around a scripted model. The agents are in libraries.py."""

import json

import pytest

from tests.support.agents.stage import staged, trained

pytestmark = pytest.mark.clients

LIBRARIES = ["agents_sdk", "with_litellm", "with_pydantic_ai", "with_langgraph", "mini_swe_agent"]
LIBRARIES += ["agents_sdk_chat", "agents_sdk_chained", "agents_sdk_streamed"]
LIBRARIES += [f"{name}_{api}" for name in ("litellm", "pydantic_ai", "langgraph") for api in ("responses", "messages")]
MAX_TURNS = 3
ANALYSIS = "<|channel|>analysis<|message|>the thought<|end|><|start|>assistant"


def calling(template, name, arguments):
    if template == "gptoss":
        return f"{ANALYSIS} to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}<|call|>"
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"the thought\n</think>\n\nAt once.\n\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def replies(template, library):
    """A call, and the reply that ends the episode."""
    if library == "mini_swe_agent":
        commands = "printf plan%s ted", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo Done."
        return [calling(template, "bash", {"command": command}) for command in commands]
    last = f"{ANALYSIS}<|channel|>final<|message|>Done." if template == "gptoss" else "enough\n</think>\n\nDone."
    return calling(template, "plant", {"trees": ["ash", "elm"], "depth": 2, "plot": {"row": 3}}), last


@pytest.fixture(scope="module", params=["qwen3_5_think", "gptoss"])
def play(request, tmp_path_factory):
    rows = [{"prompt": name, "own_limit": limit} for name in [*LIBRARIES, "agents_sdk_hands_off"] for limit in (50, 2)]
    agent = {"function": "tests.support.agents.libraries:dispatch", "max_turns": MAX_TURNS, "timeout": 120}
    folder = tmp_path_factory.mktemp("libraries")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(folder))
        with staged(folder, agent, rows, request.param) as stage:

            def play(library, choose, own_limit=50):
                row = rows.index({"prompt": library, "own_limit": own_limit})
                attempt, script = stage.play(*choose(*replies(request.param, library)), row=row, max_new_tokens=500)
                assert (attempt.failures, trained(attempt)) == ({}, script.sampled)
                return attempt, script

            yield play


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_gets_typed_arguments_and_keeps_its_thinking_in_one_row(play, library):
    attempt, script = play(library, lambda call, last: [call, last])
    assert (attempt.reward, len(attempt.rows), attempt.is_unfinished) == (1, 1, False)
    assert "the thought" in script.seen()


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_is_truncated_and_left_to_be_scored_when_it_runs_out_of_turns(play, library):
    attempt, _ = play(library, lambda call, _: [call])
    assert (attempt.reward, attempt.is_unfinished, attempt.rows[-1].finish_reason) == (None, True, "length")
    assert attempt.counts.turns == MAX_TURNS


@pytest.mark.parametrize("library", ["agents_sdk", "with_pydantic_ai", "with_langgraph"])
def test_so_it_is_when_it_raises_at_a_limit_of_its_own(play, library):
    attempt, _ = play(library, lambda call, _: [call], own_limit=2)
    assert (attempt.reward, attempt.is_unfinished, attempt.counts.turns) == (None, True, 2)


@pytest.mark.parametrize("library", ["agents_sdk", "with_pydantic_ai"])
def test_a_call_that_makes_it_give_up_leaves_the_episode_to_be_scored(play, library):
    attempt, _ = play(library, lambda call, _: [call.replace("plant", "fell")])
    assert (attempt.reward, attempt.is_unfinished, attempt.rows[-1].finish_reason) == (None, True, "stop")


def test_the_agents_sdk_hands_off_to_an_agent_with_an_output_type(play):
    def choose(call, last):
        return [call.replace("plant", "transfer_to_gardener"), call, last.replace("Done.", '{"row": 3}')]

    attempt, script = play("agents_sdk_hands_off", choose)
    assert (attempt.reward, [len(row.sampled_spans) for row in attempt.rows]) == (1, [1, 2])
    assert ["follows this schema" in script.seen(call) for call in range(3)] == [False, True, True]
