"""What is said of unknown keys, and whether the hints and docs/migrating.md name only real ones."""

import dataclasses
import inspect
import re

import pytest

from megatron_grpo.config import Config, dump_config
from megatron_grpo.config.binding import all_keys
from megatron_grpo.config.foreign import GUESSES, OPEN_R1, TRL, VERL
from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from tests.support import ROOT

PAGE = (ROOT / "docs" / "migrating.md").read_text()
OURS = {*dict(all_keys()), *(f"rewards.N.{name}" for name in RewardConfig.model_fields)}
JUDGE = "rewards: [{function: judge, kwargs: {url: 'http://127.0.0.1:1/v1', model: m, prompt: '{completion}'}}]"


def problem(load, text="", *overrides):
    with pytest.raises(InputError) as raised:
        load(text, *overrides)
    return str(raised.value)


def keys_in(text):
    return set(re.findall(rf"(?<![\w./])(?:{'|'.join(Config.model_fields)}|reference)(?:\.(?!md\b|py\b)\w+)+", text))


def column(title):
    """The names in backticks under that heading, in all the page's tables."""
    names = set()
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        for index in (index for index, cell in enumerate(head) if cell == title):
            names.update(name for row in rows for name in re.findall(r"`([\w.]+)`", row[index]))
    return names


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("rollout.top_p", "training samples from the whole distribution"),
        ("vllm.top_k", "the keys here are"),
        ("epochs", "train.epochs counts passes over the data, and algorithm.epochs"),
        ("eval.steps", "did you mean eval.every?"),
        ("eval.num_generations", "did you mean eval.samples?"),
        ("optimizer.epsilon", "did you mean optimizer.eps?"),
        ("algorithm.epsilon", "did you mean algorithm.clip_low?"),
        ("optimizer.warmup_ratio", "did you mean optimizer.warmup_steps? It counts steps"),
        ("rollout.name", "did you mean rollout.engine?"),
        ("data.max_new_tokens", "did you mean rollout.max_new_tokens?"),
        ("lora.r", "did you mean lora.rank?"),
        ("parallel.tensor_model_parallel_size", "did you mean parallel.tensor?"),
        ("vllm.tensor_model_parallel_size", "did you mean vllm.tensor?"),
        ("train.ppo_epochs", "did you mean algorithm.epochs?"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "did you mean eval.samples?"),
        ("trainer.total_epochs", "did you mean train.epochs?"),
        ("chat_template", "a template's text goes under data.chat_template_kwargs"),
        ("actor_rollout_ref.model.custom_chat_template", "a template's text goes under data.chat_template_kwargs"),
        ("actor_rollout_ref.actor.kl_loss_type", "did you mean algorithm.kl_estimator? low_var_kl is k3, mse is k2"),
        ("dataset_mixture", "did you mean data.mixture? A weight here is a source's share of the draws"),
        ("model.lora", "did you mean lora.rank, lora.alpha and lora.targets?"),
        ("rewards.0.model", "write it as an item of rewards: {function: reward_model"),
    ],
)
def test_a_hint_names_the_key_with_that_meaning_or_says_why_there_is_none(load, key, said):
    assert f"unknown key {key}; {said}" in problem(load, "", f"{key}=1")


@pytest.mark.parametrize(
    "key",
    ["data.streaming", "rollout.timeout", "teacher.dtype", "eval.lag", "train.every", "lora.lr", "teacher.max_steps"],
)
def test_a_namesake_with_another_meaning_is_not_suggested(load, key):
    assert f"unknown key {key}; the keys here are" in problem(load, "", f"{key}=1")


def test_a_namesake_is_listed_with_its_subject(load):
    assert problem(load, "data: {streaming: true}").endswith("rollout.streaming (where completions come from)")


def test_a_pasted_verl_section_gets_a_hint_for_each_line(load):
    text = "actor_rollout_ref:\n  actor:\n    optim: {lr: 1}\n    fsdp_config: {a: 1}\n  rollout:\n    n: 5"
    assert [line.partition("run.yaml:")[2] for line in problem(load, text).splitlines()] == [
        "3: unknown key actor_rollout_ref.actor.optim.lr; did you mean optimizer.lr?",
        "4: unknown key actor_rollout_ref.actor.fsdp_config; Megatron shards the model, as the parallel section says",
        "6: unknown key actor_rollout_ref.rollout.n; did you mean rollout.group_size?",
    ]


def test_every_key_that_a_hint_or_the_migration_page_names_exists():
    suggested = keys_in(" ".join(hint for table in (TRL, OPEN_R1, VERL, GUESSES) for hint in table.values()))
    documented = column("Here")
    assert len(suggested) > 50 < len(documented)
    assert suggested | documented <= OURS
    assert not OURS & {*VERL, *GUESSES}


def test_every_name_given_as_trl_s_is_one():
    import peft
    import trl

    import_bitsandbytes()  # before TRL does, so that nothing asks the hub
    configs = trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments, trl.DistillationConfig, peft.LoraConfig
    real = {field.name for config in configs for field in dataclasses.fields(config)}
    real |= {*inspect.signature(trl.GRPOTrainer).parameters}
    assert len(column("TRL")) > 30
    assert TRL.keys() | column("TRL") <= real


def test_the_page_s_examples_load(load):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    for example in examples:
        load(example)


def test_a_reward_model_s_path_is_relative_to_the_file_and_its_settings_survive_a_dump(load, tmp_path):
    config = load("rewards: [{function: reward_model, kwargs: {path: ./rm, max_tokens: 1e3, truncate: true}}]")
    assert config.rewards[0].kwargs == {"path": f"{tmp_path}/project/rm", "max_tokens": 1000, "truncate": True}
    assert load(dump_config(config)) == config
    assert problem(load, "rewards: [{function: reward_model}]").endswith(":1: rewards.0.kwargs.path is required")
    config = load(JUDGE, "rewards.0.kwargs={verdicts: {yes: 1, no: 0}, range: [0, 1], request: {temperature: null}}")
    assert config.rewards[0].kwargs["verdicts"] == {"yes": 1, "no": 0}
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("api_key=sk-secret", "name its environment variable as api_key_env"),
        ("api_key_env=sk-secret", "never the key itself"),
        ("url=http://me:sk-secret@127.0.0.1/v1", "cannot have a password"),
        ("url=127.0.0.1:1", "should be a base URL"),
        ("prompt=Rate it", "has no {completion}"),
        ('prompt=Rate {completion} as {"score": 1}', "double a brace to keep it"),
        ("prompt=Rate {completion} {prompt.__class__}", "more than a column's name"),
        ("pattern=Score", "needs one (group)"),
        ("retrys=1", "did you mean rewards.0.kwargs.retries?"),
    ],
)
def test_a_judge_s_settings_are_checked_with_the_config_and_no_key_is_shown(load, setting, said):
    message = problem(load, JUDGE, f"rewards.0.kwargs.{setting}")
    assert said in message
    assert "sk-secret" not in message
