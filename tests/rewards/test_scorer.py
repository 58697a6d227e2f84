"""Real worker processes, and the ways in which a reward function goes wrong."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.records import Score
from megatron_grpo.rewards.workers import worker
from tests.support import ROOT
from tests.support.rewards.scoring import group, reward, start, totals


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_weights_names_kwargs_and_none():
    rewards = reward("edits_its_input"), reward("length", weight=0.5), reward("length", weight=0)
    with start(*rewards, reward("only_what_it_names", name="right", kwargs={"bonus": 10})) as scorer:
        first, second = scorer.score([group(answer="a", other=1)])[0]
    assert first == Score(11.5, {"edits_its_input": None, "length": 1, "length_2": 1, "right": 11}, {})
    assert second.reward == 11
    assert scorer.names == list(first.parts)


@pytest.mark.parametrize("chat", [False, True])
def test_the_arguments_are_those_of_trl(chat):
    content = [{"role": "user", "content": "p"}] if chat else "p"
    expected = {
        "prompts": [content] * 2,
        "completions": [[{"role": "assistant", "content": text}] if chat else text for text in ("a", "bb")],
        "completion_ids": [[5, 2]] * 2,
        "finish_reasons": ["stop"] * 2,
        "answer": ["007"] * 2,
    }
    with start(reward("expects", kwargs={"expected": expected})) as scorer:
        assert scorer.score([group(content, answer="007")])[0][0] == Score(1, {"expects": 1}, {})


def test_async_functions_keep_one_event_loop():
    with start(reward("counts_loops")) as scorer:
        assert totals(scorer, group(), group()) == [[1, 1], [1, 1]]


def test_verl_functions_and_verl_columns():
    columns = {"data_source": "gsm", "reward_model": {"ground_truth": "a"}, "extra_info": {"index": 10}}
    with start(reward("compute_score"), RewardConfig(function="exact_match", weight=100)) as scorer:
        assert totals(scorer, group(texts=("a", "b", "raise"), **columns)) == [[114, 13, None]]


def test_failures_are_reported_and_never_a_zero():
    causes = {
        "raise": "KeyError: 'oops' (functions.py:",
        "loop": "timed out after 3 s",
        "exit": "SystemExit",
        "die": "ended its process (exit code 3)",
        "kill": "ended its process (signal 9",
        "nan": "returned nan",
        "huge": "returned -1.797",
        "text": "returned '1'",
        "short": "returned 1 scores for 2 completions",
        "scalar": "returned 1.0, not a list",
    }
    with start(reward("obeys"), reward("length"), timeout=3) as scorer:
        *failed, fine = scorer.score([group(order) for order in (*causes, "behave")])
    for (order, cause), (first, second) in zip(causes.items(), failed, strict=True):
        assert (first.reward, first.parts) == (None, {"obeys": None, "length": 1})
        assert first.failures["obeys"].startswith(cause)
        assert second.reward == (3 if order in ("nan", "huge", "text") else None)
    assert [score.reward for score in fine] == [2, 3]


def test_a_weighted_sum_beyond_float32_is_a_failure():
    with start(reward("length", weight=1e38)) as scorer:
        fits, overflows = scorer.score([group()])[0]
    assert (fits.reward, overflows.reward) == (1e38, None)
    assert overflows.failures["length"].startswith("the weighted sum of the rewards is 2e+38")


def test_no_score_masks_the_sample():
    with start(reward("obeys", weight=-1)) as scorer:
        assert scorer.score([group("none")]) == [[Score(None, {"obeys": None}, {}), Score(-1, {"obeys": 1}, {})]]


def test_a_function_of_weight_0_changes_no_reward():
    orders = [group(order) for order in ("raise", "nan", "behave")]
    with start(reward("obeys", weight=0), reward("length")) as scorer:
        assert totals(scorer, *orders) == [[1, 2]] * 3
        assert "KeyError" in scorer.score(orders)[0][0].failures["obeys"]
    with start(reward("obeys"), reward("length", weight=0)) as scorer:
        assert totals(scorer, group("none")) == [[None, 1]]


def test_a_forked_child_never_answers_for_the_worker():
    with start(reward("forks")) as scorer:
        groups = [group(order, ["x" * n]) for n, order in enumerate(("raise", "exit", "behave", "behave"), 1)]
        assert totals(scorer, *groups) == [[11], [20], [30], [40]]


def test_a_file_s_function_can_go_to_a_spawn_pool():
    with start(reward("spawns")) as scorer:
        assert totals(scorer, group()) == [[1, 2]]


@pytest.mark.parametrize(
    ("lib", "imports"),
    [("", "import helpers"), ("lib/", "import helpers"), ("", "helpers = importlib.import_module('helpers')")],
)
def test_two_folders_with_a_module_of_one_name_are_refused(tmp_path, lib, imports):
    for value in "12":
        (tmp_path / value / lib).mkdir(parents=True)
        (tmp_path / value / lib / "helpers.py").write_text(f"VALUE = {value}")
        (tmp_path / value / "math.py").write_text("")  # as among verl's scorers; `import math` does not mean it
        (tmp_path / value / "r.py").write_text(
            f"import importlib, math, sys\nsys.path.append('{tmp_path / value / lib}')\n"
            f"def f():\n {imports}\n return [helpers.VALUE] * 2"
        )
    first, second = (RewardConfig(function=f"{tmp_path}/{value}/r.py:f") for value in "12")
    with pytest.raises(InputError, match=f"rewards.1: .*imports helpers, and would get .*1/{lib}helpers.py and not"):
        start(first, second)
    (tmp_path / "2" / lib / "helpers.py").write_text("VALUE = 1")
    with start(first, second) as scorer:
        assert totals(scorer, group()) == [[2, 2]]


def test_rows_of_verl_s_files_and_plain_ones_are_graded_side_by_side():
    common = {"data_source": "", "extra_info": {"index": 0}, "ground_truth": None}
    rows = {"answer": None, "reward_model": {"ground_truth": "a"}}, {"answer": "bb", "reward_model": None}
    with start(reward("compute_score"), RewardConfig(function="exact_match", weight=10)) as scorer:
        assert totals(scorer, *(group(**row, **common) for row in rows)) == [[11, 0], [0, 11]]
        assert scorer.score([group(answer=None, solution="a", **common)])[0][0].parts["compute_score"] == 1


def test_a_frozen_worker_times_out_on_a_row_that_it_never_reads():
    with start(reward("pid"), timeout=1) as scorer:
        os.kill(int(totals(scorer, group())[0][0]), signal.SIGSTOP)
        frozen, replaced = scorer.score([group(page="x" * 2**20), group()])
    assert frozen[0].failures["pid"].startswith("timed out after 1 s")
    assert not replaced[0].failures


def test_a_worker_that_leaks_is_replaced_and_costs_no_score(monkeypatch, caplog):
    monkeypatch.setattr(worker, "_LEAKED_BYTES", 50 << 20)
    with start(reward("leaks")) as scorer:
        pids = [pid for pid, _ in totals(scorer, *map(group, ("", "files", "", "memory", "")))]
    assert pids[0] == pids[1] != pids[2] == pids[3] != pids[4]
    assert "open files" in caplog.text
    assert "has grown" in caplog.text


def test_a_large_column_is_copied_once_unless_the_function_edits_it():
    with start(reward("counts_copies"), reward("uses_up_its_tests")) as scorer:
        small, large = scorer.score([group(tests=[7, 8]), group(tests=list(range(20_000)))])
    assert small[1].parts == {"counts_copies": 2, "uses_up_its_tests": 8}
    assert large[1].parts == {"counts_copies": 1, "uses_up_its_tests": 19_999}


def test_a_function_is_sent_only_what_it_can_read():
    prompt, texts, completions = group(texts=["1", "</think>1"], answer="1", unpicklable=lambda: None)
    with start(reward("only_what_it_names"), RewardConfig(function="math_answer", weight=10)) as scorer:
        assert totals(scorer, (replace(prompt, rendered="p<think>\n"), texts, completions)) == [[1, 10]]


def test_a_missing_column_is_named():
    with start(RewardConfig(function="exact_match")) as scorer:
        cause = scorer.score([group(answers="a")])[0][0].failures["exact_match"]
    assert "needs the column 'answer'" in cause
    assert "did you mean answers?" in cause


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (RewardConfig(function="math_anwser"), r"rewards.0: .*did you mean math_answer\?"),
        (RewardConfig(function="__main__:f"), "put it in a file of its own"),
        (reward("missing"), "has no function 'missing'"),
        (reward("only_what_it_names", kwargs={"bonsu": 1}), r"takes no argument 'bonsu'; did you mean bonus\?"),
    ],
)
def test_a_function_that_cannot_load_fails_at_once(config, message):
    with pytest.raises(InputError, match=message):
        start(config)


def test_a_file_that_exits_on_import(tmp_path):
    (tmp_path / "r.py").write_text("raise SystemExit(0)")
    with pytest.raises(InputError, match="ended the process"):
        start(RewardConfig(function=f"{tmp_path}/r.py:f"))


def test_workers_share_the_groups_and_results_keep_their_order():
    with start(reward("length"), reward("pid", weight=0), workers=2) as scorer:
        scores = scorer.score([group(texts=["x" * n]) for n in range(40)])
        pids = {int(score.parts["pid"]) for (score,) in scorer.score([group(texts="a")] * 40)}
    assert [score.reward for (score,) in scores] == list(range(40))
    assert os.getpid() not in pids
    assert all(map(has_ended, pids))


def test_a_worker_outlives_the_thread_that_restarted_it_and_a_stop_signal():
    with start(reward("obeys", weight=0), reward("pid")) as scorer:
        with ThreadPoolExecutor(1) as thread:
            pid = thread.submit(totals, scorer, group("die"), group()).result()[1][0]
        os.kill(int(pid), signal.SIGTERM)
        assert totals(scorer, group()) == [[pid, pid]]


def test_close_ends_a_running_call_and_what_it_started(tmp_path):
    file = tmp_path / "pid"
    with ThreadPoolExecutor(1) as thread:
        with start(reward("hangs_with_a_child")) as scorer:
            call = thread.submit(scorer.score, [group(str(file))])
            eventually(lambda: file.exists() and file.read_text())
        with pytest.raises(RunError, match="closed"):
            call.result()
    eventually(lambda: has_ended(int(file.read_text())))


def test_each_call_starts_from_the_configs_kwargs():
    with start(reward("pops", kwargs={"stock": {"items": [1, 2]}}), workers=1) as scorer:
        assert totals(scorer, group(), group(), group()) == [[2, 2]] * 3


def test_a_busy_worker_and_what_it_started_die_with_a_killed_script_that_has_no_main_guard(tmp_path):
    file = tmp_path / "pid"
    (tmp_path / "script.py").write_text(
        "from tests.support.rewards.scoring import *\n"
        f"start(reward('hangs_with_a_child')).score([group({str(file)!r})])\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], env=environment) as script:
        try:
            eventually(lambda: file.exists() and file.read_text())
            started = [each.pid for each in psutil.Process(script.pid).children(recursive=True)]
        finally:
            script.kill()
    assert int(file.read_text()) in started
    eventually(lambda: all(map(has_ended, started)))
