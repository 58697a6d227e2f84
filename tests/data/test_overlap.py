"""No held-out prompt is trained on, and an evaluation set that is trained on says so."""

from types import SimpleNamespace

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import check_lengths, load_data
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.rollout.task import open_task
from tests.support.prompts import contents, json_lines, message

TEXTS = ["x" * length for length in range(1, 21)]


@pytest.fixture
def write(tmp_path):
    def write(name, prompts):
        (tmp_path / name).write_text(json_lines({"prompt": prompt, "file": name} for prompt in prompts))
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("spell", [str, lambda text: f" {text}\n", lambda text: [message("user", text)]])
def test_no_copy_of_a_held_out_prompt_is_trained_on(write, spell):
    data = load_data(DataConfig(train=(write("a.jsonl", TEXTS), write("b.jsonl", map(spell, TEXTS))), eval_split=5), 0)
    held_out, trained = (
        [str(text).count("x") for text in contents(rows)] for rows in (data.eval["held_out"], data.train)
    )
    assert len(held_out) == 5
    assert sorted(trained) == sorted(2 * [length for length in range(1, 21) if length not in held_out])


def test_the_same_last_message_in_another_conversation_is_another_prompt(write):
    chats = [[message("system", text), message("user", "Go on")] for text in TEXTS]
    assert len(load_data(DataConfig(train=write("a.jsonl", chats), eval_split=5), 0).train) == 15


def test_a_split_of_one_repeated_prompt_is_refused(write):
    with pytest.raises(InputError, match=r"every other row of data.train repeats a held-out prompt"):
        load_data(DataConfig(train=write("a.jsonl", ["a"] * 4), eval_split=1), 0)


def test_fingerprints_are_those_that_stopped_runs_hold(write, make_codec):
    path = write("a.jsonl", TEXTS)
    assert load_data(DataConfig(train=path, eval_split=5), 0).fingerprint[:16] == "64fca51908c39145"
    config = DataConfig(train=(path, path), eval_split=5, drop_overlong=True)
    assert load_data(config, 0).fingerprint[:16] == "5c081757deb4dec2"
    assert check_lengths(load_data(config, 0), make_codec(), config, 11)[0].fingerprint[:16] == "b6e453dc585f9c18"


@pytest.fixture
def load(tiny_model, tmp_path):
    def load(leader=0, **sections):
        required = {
            "output_dir": tmp_path,
            "model": {"path": tiny_model()},
            "rewards": [{"function": "regex_format", "kwargs": {"pattern": "."}}],
        }
        place, layout = SimpleNamespace(data=leader), SimpleNamespace(data=2)
        ranks = SimpleNamespace(place=place, layout=layout, gather_among_leaders=lambda own: [own])
        with open_task(parse_config(required | sections), open_model(tiny_model()), ranks):
            pass

    return load


def test_the_first_leader_alone_says_what_overlaps(load, write, caplog):
    path = write("a.jsonl", TEXTS)
    data = {"train": [path, path], "eval_split": 1, "eval": write("e.jsonl", ["new", *TEXTS])}
    load(data=data)
    load(data=data, leader=1)
    assert caplog.text.count("1 row(s) of data.train repeat a prompt that data.eval_split holds out") == 1
    assert caplog.text.count("also in data.train. Trained on in the evaluation set eval: 19 of 21") == 1


def test_an_evaluation_of_too_many_completions_is_refused(load):
    with pytest.raises(InputError, match="over the limit of 4,194,304 completions"):
        load(data={"train": "generated:addition", "eval_split": 100}, eval={"samples": 50_000, "temperature": 1})
