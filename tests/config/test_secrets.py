"""A secret is never part of a config, and so of no file that a run writes."""

import json
import re

import pytest

from megatron_grpo.config import dump_config
from megatron_grpo.config.secrets import with_secrets, without_secrets
from megatron_grpo.errors import InputError

SECRET = "q7Zp-81xKw03mv"
PLACES = {
    "agent.environment_kwargs": ["agent.environment=env.py:Env"],
    "rewards.0.kwargs": [],
    "data.chat_template_kwargs": [],
}


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_under_any_kwargs_is_refused_by_its_key_and_not_shown(load, monkeypatch, place):
    monkeypatch.setenv("SEARCH_API_KEY", "exported-in-the-shell")
    for kwargs in [
        *({name: "hunter" + "2"} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "db_password", "client-secret")),
        *({name: SECRET} for name in ("token", "key", "serper_key", "github_token", "api_key_2")),
        *({"serper_key": value} for value in ("3f2b8c1e-7a4d-4e9b-b1c6-0d5f9a2e7c43", "sk-test-123")),
        {"password": 12345678},
        {"prompt": f"Log in with password={SECRET}"},
        {"clients": [{"headers": {"Authorization": f"Basic {SECRET}"}}]},
        {"headers": {"X-Api-Key": SECRET}},
        {"headers": [f"X-Api-Key: {SECRET}"]},
        {"api_keys": [SECRET]},
        {"credentials": {"user": "me", "pin": SECRET}},
        {"database": f"postgres://me:{SECRET}@127.0.0.1/db"},
        {"url": f"http://127.0.0.1/search?q=1&key={SECRET}"},
        {"command": ["serve", "--token", SECRET]},
        {"request": json.dumps({"api_key": SECRET})},
        {"judge": "sk-" + SECRET * 2},
        {"login": "exported-in-the-shell"},
    ]:
        with pytest.raises(InputError, match=rf"{place}\.{next(iter(kwargs))}.*looks like a secret") as refusal:
            load("", *PLACES[place], f"{place}={json.dumps(kwargs)}")
        assert not re.search(f"{SECRET}|hunter|12345678|exported-in", str(refusal.value))


@pytest.mark.parametrize(
    "override",
    [
        f"slurm.setup=module load cuda; export WANDB_API_KEY={SECRET}",
        f"slurm.options=['--export=ALL,HF_TOKEN={SECRET}']",
        f"vllm.extra_args=[--hf-token, {SECRET}]",
        f"teacher.urls=['http://me:{SECRET}@127.0.0.1:1']",
    ],
)
def test_a_secret_in_a_command_or_a_url_is_refused(load, override):
    with pytest.raises(InputError, match="looks like a secret"):
        load("", override)


def test_ordinary_values_with_such_names_pass_as_they_are(load, monkeypatch):
    monkeypatch.setenv("PWD", "/home/me/my-project")
    kwargs = {
        "key": "gsm8k_final_answer",
        "answer_key": "final-answer",
        "token": "<answer>",
        "stop_token": "END-OF-TURN",
        "max_tokens": 1_000_000,
        "secret": 42,
        "secret_word": "apple",
        "api_key": "EMPTY",
        "api_key_env": "MY_KEY",
        "credentials": "~/keys/service.json",
        "command": "cd ${HOME} && sort --key=2",
        "corpus": "/home/me/my-project/corpus.txt",
        "image": "docker://ubuntu:24.04@sha256:0a1b",
        "pattern": "${x}$",
        "id_key": "instance-id",
        "model_key": "Qwen/Qwen2.5-7B-Instruct",
        "required_keys": ["first-name", "created-at"],
        "reflection_tokens": ["double-check"],
        "fail_to_pass": ["tests/test_a.py::test_b"],
        "private_key": "~/.ssh/id_rsa",
        "gcp_credentials": "service.json",
        "prompt": 'Does it call login(password=password)? Reply as {"pass": "yes-or-no"}.',
    }
    setup = "slurm.setup=export HF_TOKEN=$(cat ~/token) TOKENIZERS_PARALLELISM=false"
    config = load("", f"rewards.0.kwargs={json.dumps(kwargs)}", "data.eval.secret=a.jsonl", setup)
    assert with_secrets(config.rewards[0].kwargs) == kwargs


def test_a_config_holds_the_name_of_a_variable_and_the_code_gets_its_value(load, monkeypatch):
    kwargs = {
        "api_key": "${A}",
        "more": [{"Authorization": "Bearer ${A}", "db": "x://me:${DB_PASSWORD}@h", "a": "${A}"}],
    }
    config = load("", f"rewards.0.kwargs={json.dumps(kwargs)}")
    with pytest.raises(InputError, match=r"\$\{A\}, but that environment variable is not set"):
        with_secrets(config.rewards[0].kwargs)
    for variable in ("A", "DB_PASSWORD"):
        monkeypatch.setenv(variable, SECRET)
    assert with_secrets(config.rewards[0].kwargs) == json.loads(re.sub(r"\$\{\w+\}", SECRET, json.dumps(kwargs)))
    assert SECRET not in dump_config(config)
    assert load(dump_config(config)) == config


def test_the_secrets_in_an_earlier_runs_settings_are_starred():
    stored = {"seed": 1, "rewards": [{"function": "f.py:f", "kwargs": {"api_key": SECRET, "n": 2}}]}
    assert without_secrets(stored) == json.loads(json.dumps(stored).replace(SECRET, "***"))
