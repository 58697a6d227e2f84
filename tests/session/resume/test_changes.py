"""What a launch does with settings, code or a date that differ from the last one's."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import upgrade_settings
from megatron_grpo.session import inputs
from megatron_grpo.session.resume.changes import changed_settings, code_sources, rollout_settings
from megatron_grpo.session.resume.identity import require_same
from tests.support.recorded import merged, replay_config, skewed_records, write_jsonl
from tests.support.runs import Run

REWARD = "def grade(completions, **columns):\n    return [{}] * len(completions)\n"
ONE_STEP = {"train": {"time_budget": 1e-3}}


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ({"seed": 1}, True),
        ({"rollout": {"temperature": 0.5}}, True),
        ({"rollout": {"max_new_tokens": 4}}, True),
        ({"rollout": {"lag": 0}}, True),
        ({"data": {"system_prompt": "Be brief."}}, True),
        ({"data": {"assistant_prefix": "So"}}, True),
        ({"data": {"shuffle": False}}, True),
        ({"model": {"float32_logits": True}}, True),
        ({"rewards": [{"function": "/a/reward.py:other"}]}, True),
        ({"rewards": [{"function": "/a/reward.py:grade", "weight": 2}]}, True),
        ({"rewards": [{"function": "/a/reward.py:grade", "kwargs": {"strict": True}}]}, True),
        ({"rewards": [{"function": "/moved/reward.py:grade"}], "data": {"train": "/moved/prompts.jsonl"}}, False),
        ({"optimizer": {"lr": 1}, "algorithm": {"kl_coef": 1}, "parallel": {"data": 2}}, False),
        ({"rollout": {"max_sequences": 2}, "scoring": {"workers": 2}, "eval": {"temperature": 1}}, False),
    ],
)
def test_which_settings_shape_the_rollouts_that_are_saved_ahead(live, change, matters):
    before = live(rollout={"lag": 1}, rewards=[{"function": "/a/reward.py:grade"}])
    settings = (parse_config(config).model_dump(mode="json") for config in (before, merged(before, change)))
    assert any(changed_settings(*(rollout_settings(each, []) for each in settings))) == matters


def test_a_key_that_a_later_version_added_is_no_change(live):
    now = parse_config(live()).model_dump(mode="json")
    older = now | {"rewards": [{"function": "tests.support.custom:high_tokens"}]}
    assert upgrade_settings(older) == now
    assert not list(changed_settings(merged(now, {"rollout": {"bucket_mib": 128.0}}), now))  # the default of 0.1


def test_settings_that_a_stricter_rule_refuses_still_gain_the_new_keys(live):
    stored = parse_config(live()).model_dump(mode="json") | {"seed": -1}
    older = {key: value for key, value in stored.items() if key != "agent"}
    assert upgrade_settings(older | {"model": {"path": stored["model"]["path"]}}) == stored


@pytest.mark.parametrize("is_older", [True, False])
def test_a_run_whose_rows_an_earlier_version_misread_is_told_how_to_go_on(is_older):
    with pytest.raises(InputError, match="the training prompts") as refusal:
        require_same({"data": "then"}, {"data": "now"}, Path("run"), {} if is_older else {"the files": "config.json"})
    assert ("megatron-grpo export run FOLDER" in str(refusal.value)) == is_older


def test_a_reward_in_a_module_has_a_digest_and_a_built_in_has_none(live):
    rewards = [
        {"function": name} for name in ("math_answer", "tests.support.custom:high_tokens", "absent.module:grade")
    ]
    config = parse_config(live(rewards=rewards))
    assert list(code_sources(config)) == ["the code of rewards[1]"]


def test_saved_rollouts_are_drawn_again_after_an_edit_of_the_reward_and_a_finished_run_names_changes(
    live, tmp_path, caplog
):
    (reward := tmp_path / "reward.py").write_text(REWARD.format(1.0))
    config = live(rollout={"lag": 1}, rewards=[{"function": f"{reward}:grade"}], train={"steps": 2})
    megatron_grpo.train(merged(config, ONE_STEP))
    reward.write_text(REWARD.format(0.25))
    megatron_grpo.train(config)
    assert "step 2 are drawn again, because of the code of rewards[0]" in caplog.text
    assert Run(config).column("reward") == [1.0, 0.25]
    assert len(set(Run(config).rows_drawn)) == 8
    caplog.clear()
    megatron_grpo.train(config)
    assert "already finished" in caplog.text
    assert "ignored" not in caplog.text
    reward.write_text(REWARD.format(2))
    megatron_grpo.train(merged(config, {"optimizer": {"lr": 0.5}}))
    assert "were ignored" in caplog.text
    assert "\n  optimizer.lr: 0.003 -> 0.5\n  the code of rewards[0]: " in caplog.text


def test_check_refuses_the_resume_that_train_refuses(live, tmp_path, capsys):
    megatron_grpo.train(live(**ONE_STEP))
    (config := tmp_path / "run.yaml").write_text(json.dumps(live()))
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": f"other {row}"} for row in range(4)])
    assert main(["check", str(config)]) == 0
    capsys.readouterr()
    errors = []
    for command in ("check", "train"):
        assert main([command, str(config), f"data.train={other}"]) == 2
        errors.append(capsys.readouterr().err.partition("error: ")[2])
    assert errors[0] == errors[1]
    assert "data" in errors[0]


def test_a_template_prints_the_date_on_which_the_run_began(live, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3"), tmp_path / "dated")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%F %T.%f') }}|{{ messages[0].content }}")
    sections = {"model": {"path": str(model)}, "data": {"chat_template": True}}
    megatron_grpo.train(live(train={"steps": 1}, **sections))
    copy = live("copy", train={"steps": 2}, **sections)
    shutil.copytree(Run(live()).folder / "checkpoints", Path(copy["output_dir"], "checkpoints"))
    megatron_grpo.train(copy)
    (date,) = {line["prompt"].partition("|")[0] for line in Run(live()).rollouts + Run(copy).rollouts}
    assert timedelta(0) < datetime.now() - datetime.fromisoformat(date) < timedelta(days=1)


def test_a_run_that_began_with_a_model_that_is_now_refused_goes_on(tiny_model, tmp_path, monkeypatch, caplog):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    fields = json.loads((model / "config.json").read_text())
    fields["rope_parameters"] |= {"type": "linear", "factor": 2.0}
    (model / "config.json").write_text(json.dumps(fields))
    path = write_jsonl(tmp_path / "rollouts.jsonl", skewed_records(1, 1) + skewed_records(2, 1))
    config = replay_config(str(model), path, tmp_path / "run", checkpoint={"every": 1})
    with pytest.raises(InputError, match="rope has type 'linear'"):
        megatron_grpo.train(config)
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(inputs, "audit_model", lambda source: None)
        megatron_grpo.train(config)
    megatron_grpo.train(merged(config, {"train": {"steps": 2}}))
    assert "a new one would be refused" in caplog.text
    assert Run(config).column("step") == [1, 2]
