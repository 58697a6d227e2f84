"""What YAML text means, and what is said when it is wrong."""

import subprocess
import sys

import pytest

from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError


def test_numbers_are_read_as_written(load):
    config = load("optimizer: {lr: 1e-6}\ntrain: {steps: 010, micro_batch_tokens: 1e4}\nseed: 1_000")
    assert (config.optimizer.lr, config.train.steps) == (1e-6, 10)
    assert (config.train.micro_batch_tokens, config.seed) == (10_000, 1000)


@pytest.mark.parametrize("text", ["12:00:00", "off", "010", "no", "1e-6", "2024-01-02", "true"])
def test_text_stays_text(load, text):
    assert load(f"data:\n  system_prompt: {text}").data.system_prompt == text
    assert load("", f"data.system_prompt={text}").data.system_prompt == text


def test_untyped_values_follow_json(load):
    config = load("data:\n  chat_template_kwargs: {time: 12:00:00, a: off, b: 010, c: 1e-6, d: false, e: '7', f: 7}")
    expected = {"time": "12:00:00", "a": "off", "b": "010", "c": 1e-6, "d": False, "e": "7", "f": 7}
    assert config.data.chat_template_kwargs == expected


def test_flags_and_nulls_may_be_spelled_as_people_do(load):
    config = load("data: {shuffle: off}\noptimizer: {max_grad_norm: None}\ncheckpoint: {every: ~}\nparallel:")
    assert (config.data.shuffle, config.optimizer.max_grad_norm, config.checkpoint.every) == (False, None, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_crlf(load, encoding):
    assert load("data:\r\n  system_prompt: café\r", encoding=encoding).data.system_prompt == "café"


def test_anchors_and_merge_keys(load):
    config = load("rewards:\n- &first {function: exact_match, weight: 2}\n- {<<: *first, function: countdown}")
    assert [(reward.function, reward.weight) for reward in config.rewards] == [("exact_match", 2), ("countdown", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", r"run.yaml:2: the key seed is given twice, first on line 1"),
        ("train:\n  steps: 12:00:00", r"run.yaml:2: train.steps: should be a valid integer, not '12:00:00'"),
        ("train:\n  steps: true", r"run.yaml:2: train.steps: should be a valid integer"),
        ("train:\n  steps:", r"run.yaml:2: train.steps: needs a value"),
        ("train:\n  recompute: off", r"run.yaml:2: train.recompute: should be 'none', 'selective', 'full' or"),
        ("optimizer: {lr: nan}", r"optimizer.lr: should be a finite number"),
        ("rollout:\n  group_sise: 4", r"run.yaml:2: unknown key rollout.group_sise; did you mean rollout.group_size\?"),
        ("train:\n  lr: 1", r"unknown key train.lr; did you mean optimizer.lr\?"),
        ("train:\n  kl_coeff: 1", r"did you mean algorithm.kl_coef\?"),
        ("num_generations: 4", r"did you mean rollout.group_size\?"),
        ("train.steps: 4", r"nest it: train: \{steps: \.\.\.\}"),
        ("algorithm: {reduction: token-mean}", r"did you mean token_mean\?"),
        ("rollout:\n  group_size: 1", r"run.yaml:2: rollout.group_size: must be at least 2"),
        ("rewards:\n- weight: 2", r"run.yaml:2: rewards.0.function is required"),
        ("rewards: [math_answer]", r"rewards.0: expected a mapping such as \{function: \.\.\.\}"),
        ("data:\n  prompt_template: {question}", r"quote text that starts with a brace"),
        ("data:\n  prompt_template: Solve it", r"names no column"),
        ("data:\n  system_prompt: None", r"write null for no value"),
        ("data:\n  train: s3://bucket/x.jsonl", r"is a URL"),
        ("output_dir: ${NO_SUCH_VARIABLE}/x", r"NO_SUCH_VARIABLE\} is not set"),
        ("train:\n\tsteps: 1", r"run.yaml:2: .*not tabs"),
        ("seed:\xa01", r"no-break space"),
        ("seed: !!python/name:os.getcwd ''", r"run.yaml:1: the tag .* is not supported"),
        ("seed: 1\n---\nseed: 2", r"run.yaml:3: a second YAML document"),
        ("seed: &a [*a]", r"names no earlier anchor"),
        ("seed: \x00\n", r"U\+0000"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_other_encodings_are_refused(load):
    with pytest.raises(InputError, match=r"run.yaml:2: this is not UTF-8"):
        load("data:\n  system_prompt: café", encoding="cp1252")


def test_all_mistakes_come_in_one_error(load):
    with pytest.raises(InputError) as caught:
        load("seed: -1\ntrain: {steps: 0}")
    assert [line.split(": ")[1] for line in str(caught.value).splitlines()] == ["seed", "train.steps"]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "256 KiB at most"),
        ("seed: " + "[" * 100_000, "32 levels at most"),
        (ALIAS_BOMB, "aliases expanded"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "aliases expanded"),
        (ALIAS_CHAIN, "32 levels at most"),
    ],
    ids=["size", "nesting", "alias-count", "alias-text", "alias-nesting"],
)
def test_limits(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("- a", "is a mapping"), ("seed: 1", "model.path is")])
def test_a_file_that_is_no_config(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.yaml")


def test_config_data_and_rewards_import_without_torch():
    code = "import sys, megatron_grpo.config, megatron_grpo.data, megatron_grpo.rewards; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "key",
    [
        *(f"rollout.{key}" for key in ("group_size", "prompts_per_step", "max_new_tokens", "max_refills")),
        *("scoring.workers", "eval.samples", "algorithm.epochs", "parallel.data", "vllm.servers", "slurm.nodes"),
    ],
)
def test_a_size_of_a_billion_is_refused_with_the_limit(load, key):
    with pytest.raises(InputError, match=rf"(?s){key.split('.')[1]}.*(less than or equal to|the limit of) \d"):
        load("", f"{key}={10**9}")


def test_the_largest_published_batches_are_within_the_limits(load):
    rollout = load("", "rollout.prompts_per_step=1024", "rollout.group_size=512").rollout
    assert rollout.prompts_per_step * rollout.group_size == 524_288
