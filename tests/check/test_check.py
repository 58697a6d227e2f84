import json
import re
import shutil

import pytest

from megatron_grpo.cli.main import main


@pytest.fixture
def check(one_layer_model, questions, tmp_path, capsys):
    """Run `check gsm8k` on a model folder that has no weights. Gives the exit status and all that was printed."""
    folder = shutil.copytree(one_layer_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    base = [f"model.path={folder}", f"data.train={questions}", "data.eval_split=0", f"output_dir={tmp_path}/run"]

    def check(*arguments):
        status = main(["check", "gsm8k", *base, *arguments])
        printed = capsys.readouterr()
        assert not (tmp_path / "run").exists()
        return status, printed.out + printed.err

    return check


def test_a_good_config_shows_a_prompt_rewards_and_the_arithmetic(check):
    status, printed = check("algorithm={updates_per_step: 4, epochs: 2}", "train.steps=3", "--world-size", "2")
    assert status == 0
    for text in (
        "12 training prompts",
        "<s>u:Ann has 0 figs and buys 2. How many now?",
        "'Add.\\n#### 2' gets 1 (math_answer 1)",
        "'I do not know.' gets 0",
        "256 completions of up to 512 tokens",
        "8 optimizer updates, on 8 groups (64 completions) each",
        "In 3 steps that is 24 updates and 8.00 passes",
        "ready to train, provided that its hardware has the memory planned above (--gpu-gib compares), and that the we",
    ):
        assert text in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rollout.max_new_tokens=2000"], "questions.jsonl:1: this prompt has"),
        (["rewards.0.function=countdown"], "the reward countdown failed: needs the column 'nums'"),
        (["algorithm.objective=missing.py:f"], "missing.py: no such file"),
        (
            ["algorithm.objective=tests.support.custom:rank_advantages"],
            "must take the keywords logprobs, old_logprobs, adv",
        ),
        (["algorithm.advantage=tests.support.custom:high_tokens"], "must take the keywords rewards: missing"),
        (["eval.samples=4"], "samples needs eval.temperature above 0"),
        (["parallel.tensor=3"], "tensor"),
        (["rollout.engine=vllm", "vllm.executable=no-vllm"], "no-vllm is not a program"),
        (["eval.pass_on=maths_answer"], "did you mean math_answer?"),
        (["--gpu-gib", "0"], "--gpu-gib must be above 0"),
    ],
)
def test_a_bad_config_fails_with_the_cause(check, arguments, message):
    status, printed = check(*arguments)
    assert status == 2
    assert message in printed.partition("error: ")[2]


def test_a_reward_that_fails_only_on_a_wrong_answer_is_shown(check, tmp_path):
    (tmp_path / "r.py").write_text("def last(completions): return [float(c.split()[-1]) for c in completions]")
    status, printed = check(f"rewards.0.function={tmp_path}/r.py:last")
    assert status == 0
    assert "'I do not know.' gets no score, so it would be masked (last failed: ValueError" in printed


def test_the_plan_is_for_the_longest_prompt_and_must_fit(check, questions):
    short = ["train.micro_batch_tokens=64", "rollout.max_new_tokens=8", "--gpu-gib", "0.002"]
    assert check(*short)[0] == 0
    with questions.open("a") as file:
        file.write(json.dumps({"question": "x" * 1500, "answer": "1"}) + "\n")
    status, printed = check(*short)
    assert re.search(r"with prompts of 1,5\d\d tokens", printed)
    assert (status, "error: this does not fit" in printed, "ready to train" in printed) == (2, True, False)


def test_rewards_are_tried_on_each_file_s_gold_answers(check, questions, tmp_path):
    (tmp_path / "more.jsonl").write_text('{"question": "1 + 1?", "solution": "So $\\\\boxed{2}$."}\n')
    status, printed = check(f"data.train=[{tmp_path}/more.jsonl, {questions}]")
    assert (status, "Warnings" in printed) == (0, False)
    assert "boxed{2}$.' gets 1" in printed
    (tmp_path / "none.jsonl").write_text('{"question": "1 + 1?", "answer": ""}\n')
    rewards = f"rewards=[{{function: exact_match, weight: -1}}, {{function: '{tmp_path}/r.py:missing', weight: 0}}]"
    (tmp_path / "r.py").write_text("def missing(level): ...")
    status, printed = check(f"data.train=[{questions}, {tmp_path}/none.jsonl]", rewards)
    assert status == 0
    assert "questions.jsonl:1: the reward missing failed: needs the column 'level'" in printed
    assert "questions.jsonl:1: the gold answer scores the same as a wrong one, or lower" in printed
    assert "none.jsonl:1: no completion gets a score" in printed
    assert "the 3 warning(s) above" in printed


def test_a_plan_for_other_machines_names_what_they_must_have(check):
    status, printed = check("slurm.time=12:00:00", "rollout.engine=vllm", "vllm.executable=far", "train.kernels=triton")
    assert status == 0
    assert "its machines can run vllm.executable=far and train.kernels=triton" in printed


def test_a_reward_is_tried_on_a_whole_group(check, tmp_path):
    (tmp_path / "r.py").write_text("def ranked(completions): return [0.0, 1.0, 2.0, len(completions[3])]")
    assert check(f"rewards.0.function={tmp_path}/r.py:ranked", "rollout.group_size=4")[0] == 0


def test_an_answer_column_that_math_answer_passes_over_is_named(check, tmp_path):
    (tmp_path / "o.jsonl").write_text('{"question": "1 + 1?", "solution": "It is 2, not 3.", "final_answer": "2"}\n')
    assert "from 'solution'; to use 'final_answer', name it 'answer'" in check(f"data.train={tmp_path}/o.jsonl")[1]


def test_a_folder_that_train_would_refuse_is_refused(check, tmp_path):
    (tmp_path / "other/model").mkdir(parents=True)
    status, printed = check(f"output_dir={tmp_path}/other")
    assert (status, "is not a run's folder" in printed) == (2, True)


def test_replayed_records_are_validated(check, tmp_path):
    records = [{"step": 1, "group": 0, "prompt_ids": [1], "completion_ids": [5], "reward": r} for r in (0, 1)]
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    arguments = [f"rollout.replay_path={tmp_path}/r.jsonl", "train.steps=1"]
    assert check(*arguments)[0] == 0
    with (tmp_path / "r.jsonl").open("a") as file:
        file.write("oops\n")
    status, printed = check(*arguments)
    assert (status, "r.jsonl:3" in printed) == (2, True)


def test_the_plan_counts_the_experts_that_a_sync_holds_unless_vllm_reloads_directly(check, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "wide", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048, "num_local_experts": 256}  # DeepSeek-V3's: 21 GiB
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | sizes))
    common = [f"model.path={folder}", "rollout.engine=vllm", "vllm.tensor=4", "vllm.colocate=false", "--gpu-gib", "80"]
    common[:0] = ["parallel={pipeline: 2, expert: 16, data: 16}"]
    for release, extra_args, is_held in [("0.36", "", False), ("0.33", "", True), ("0.36", "--quantization=fp8", True)]:
        (tmp_path / release / f"lib/python3.12/site-packages/vllm-{release}.0.dist-info").mkdir(0o777, True, True)
        (program := tmp_path / release / "bin/vllm").parent.mkdir(exist_ok=True)
        program.touch(0o755)
        status, printed = check(f"vllm.executable={program}", f"vllm.extra_args=[{extra_args}]", *common)
        assert ("whole layers of experts, needs 47.2 GiB" in printed) == is_held == (status == 2), printed


def test_unit_tests_are_tried_on_the_rows_own_solution(check, tmp_path):
    row = {"question": "Write f.", "solution": "def f(): return True", "tests": ["assert f()"]}
    (tmp_path / "code.jsonl").write_text(json.dumps(row))
    status, printed = check(f"data.train={tmp_path}/code.jsonl", "rewards=[{function: unit_tests}]")
    assert status == 0
    assert "gets 1 (unit_tests 1)" in printed
    assert "the gold answer scores the same" not in printed
