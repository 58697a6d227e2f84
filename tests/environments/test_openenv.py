"""The adapter against real OpenEnv servers, around a scripted model and in a real run."""

import asyncio
import time
from collections import Counter

import pytest

import megatron_grpo
from megatron_grpo.chat.image_files import decode
from megatron_grpo.records import AGENT
from tests.support.agents.stage import Script, call, save_seeing_chat_model, staged, trained
from tests.support.runs import Run

pytestmark = pytest.mark.clients

FUNCTION = "megatron_grpo.environments.openenv:play"
ROWS = {
    "guessing": {"url": "guessing"},
    "chosen": {"url": "guessing", "task_seed": 5, "reset": {"secret": 3}, "fields": ["hint"]},
    "misspelt": {"url": "guessing", "fields": ["hints"]},
    **{name: {"url": name} for name in ("echo", "moves", "safe", "dropping", "nowhere")},
}


@pytest.fixture(scope="module")
def servers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
        from tests.support.environments import openenv_servers  # only `make test-clients` has OpenEnv

        with openenv_servers.serving() as openenv_servers.address:
            yield openenv_servers


def all_close(servers):
    deadline = time.monotonic() + 10
    while servers.OPEN and time.monotonic() < deadline:
        time.sleep(0.01)
    return not servers.OPEN


@pytest.fixture(scope="module")
def stage(servers, tmp_path_factory):
    rows = [row | {"prompt": "Play.", "url": f"{servers.address}/{row['url']}"} for row in ROWS.values()]
    with staged(tmp_path_factory.mktemp("openenv"), {"function": FUNCTION, "max_turns": 5}, rows) as stage:
        yield stage


@pytest.fixture
def play(stage, servers):
    def play(name, *replies):
        attempt, script = stage.play(*replies, row=list(ROWS).index(name), seed=9)
        assert (trained(attempt), all_close(servers)) == (script.sampled, True)
        return attempt, script

    return play


def call_rewards(attempt):
    (row,) = attempt.rows
    return [each.reward for each in row.calls]


def test_each_action_gets_its_steps_reward_and_a_bad_one_gets_an_error(play, servers):
    replies = (
        "Seven.",
        '{"number": "x"}',
        '{"number": -1}',
        '<think>{}</think>```json\n{"number": 9}\n```',
        '{"number": 7}',
    )
    attempt, script = play("guessing", *replies)
    assert (attempt.failures, attempt.reward, attempt.is_unfinished) == ({}, 0.75, False)
    assert (call_rewards(attempt), servers.RESETS[-1]) == ([0, 0, 0, -0.25, 1], {"seed": 9})
    assert attempt.metrics == {"tries": 2, "done": 1, "rejected_actions": 3}
    for words in ('Play.\n\n{"hint": "Guess', '"required": ["number"]', "no JSON", "no negative", '"hint": "lower"'):
        assert words in script.seen()
    assert "the secret" not in script.seen()


def test_a_row_chooses_the_task_and_what_is_shown_of_it(play, servers):
    attempt, script = play("chosen", '{"number": 3}')
    assert (attempt.reward, servers.RESETS[-1]) == (1, {"seed": 5})
    assert "user\nGuess my number.\n\nReply" in script.seen()


def test_an_action_of_one_text_is_the_reply_itself(play):
    attempt, script = play("echo", "<think>hm</think>\nab", "c")
    assert call_rewards(attempt) == [0.5, 0.9]
    assert ("[ab]" in script.seen(), "schema" in script.seen()) == (True, False)


def test_the_choices_of_an_action_are_shown_and_rewards_of_0_leave_a_stalled_episode_to_be_scored(play):
    attempt, script = play("moves", '{"message": "P"}', "Hm.")
    assert '"enum": ["<", "P"]' in script.seen()
    assert (attempt.failures, attempt.reward, attempt.is_unfinished) == ({}, None, True)


def test_mcp_tools_are_the_models_tools(play):
    wrong = call("unlock", '{"code": 1}')
    attempt, script = play("safe", call("read_note") + call("smash"), wrong + wrong, call("unlock", '{"code": 42}'))
    assert (attempt.failures, call_rewards(attempt), attempt.metrics["rejected_actions"]) == ({}, [0, -1, 1], 1)
    for words in ("Try a code.", "Open the safe.", "<tool_response>\nThe code is 42.\n", "Error: ", "shut"):
        assert words in script.seen()


def test_images_are_shown_only_when_asked_for(play, servers, tiny_vision_model, tmp_path):
    assert "[image]" in play("safe", call("peek"), "Done.")[1].seen()
    model = {"path": str(save_seeing_chat_model(tmp_path / "seeing", "qwen3_vl", tiny_vision_model))}
    rows = [{"prompt": "Play.", "url": f"{servers.address}/{name}"} for name in ("screen", "safe")]
    with staged(tmp_path, {"function": FUNCTION, "function_kwargs": {"show_images": True}}, rows, model=model) as stage:
        screen, script = stage.play("More.", "Done.", row=0)
        safe, _ = stage.play(call("peek"), "Done.", row=1)
    assert (screen.failures, safe.failures) == ({}, {})
    assert "Play.\n\n<|vision_start|>" in script.seen()
    assert script.seen().count("<|vision_end|>Look.<|im_end|>") == 2
    assert [[decode(each.image).width for each in it.rows[-1].images] for it in (screen, safe)] == [[24, 32], [40]]


def test_an_episode_that_runs_out_of_turns_keeps_its_rewards(play):
    attempt, _ = play("guessing", '{"number": 1}')
    assert (attempt.reward, attempt.metrics["done"], attempt.rows[-1].finish_reason) == (-1.25, 0, "length")


@pytest.mark.parametrize("name", ["guessing", "safe"])
def test_an_episode_that_never_earns_a_reward_is_left_to_be_scored(play, name):
    attempt, _ = play(name, "I give up.")
    assert (attempt.failures, attempt.reward, attempt.is_unfinished) == ({}, None, True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nowhere", "no OpenEnv server answers at"), ("dropping", "ConnectionClosed"), ("misspelt", "but no hints")],
)
def test_a_fault_that_is_not_the_models_masks_the_episode(play, name, cause):
    assert cause in play(name, '{"number": 1}')[0].failures[AGENT]


def test_a_session_is_closed_when_its_episode_is_cancelled(stage, servers):
    async def cancel_while_the_model_is_called():
        script = Script(stage.codec, "Yes.", seconds=60)
        episode = asyncio.create_task(stage.episode(script))
        while not script.requests and not episode.done():
            await asyncio.sleep(0.01)
        assert servers.OPEN
        episode.cancel()

    stage.loop.run(cancel_while_the_model_is_called())
    assert all_close(servers)


def test_a_run_shares_a_full_server_and_each_group_faces_one_task(servers, tiny_model, tmp_path):
    servers.RESETS.clear()
    settings = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(tiny_model("qwen3"))},
        "data": {"train": "generated:seeds:2"},
        "agent": {"function": FUNCTION, "function_kwargs": {"url": f"{servers.address}/echo"}},
        "rollout": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 4},
        "train": {"steps": 1},
    }
    megatron_grpo.train(settings)
    (metrics,) = (run := Run(settings)).metrics
    assert (metrics["agent_failures"], metrics["unscored"], metrics["grad_norm"] > 0) == (0, 0, True)
    assert Counter(reset["seed"] for reset in servers.RESETS) == {0: 3, 1: 3}
    assert len({(line["group"], tuple(line["prompt_ids"])) for line in run.rollouts}) == 2
    assert all_close(servers)
