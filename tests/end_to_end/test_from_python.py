"""`train` with data sets, function objects and callbacks, as a notebook calls it."""

import functools
import importlib.util
import json
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers

import megatron_grpo
from megatron_grpo.backend.policy import Policy
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.config.objects import extract_objects
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from megatron_grpo.session.resume.changes import code_sources
from megatron_grpo.usercode.digests import digest
from megatron_grpo.usercode.passed_objects import sharing
from tests.support import custom, oracle
from tests.support.recorded import merged, read_jsonl
from tests.support.runs import Run

SHORT = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 4}


def above(threshold):
    def high_tokens(completion_ids):
        return [sum(token > threshold for token in ids) / len(ids) for ids in completion_ids]

    return high_tokens


def data_of(config):
    values, objects = extract_objects(config)
    with sharing(objects):
        return load_data(parse_config(values).data, 0)


def test_objects_train_as_files_do_and_resume_from_the_same_call(live, prompts, caplog, capsys):
    shared = {"rollout": SHORT | {"lag": 1}}
    own = {
        "objective": "tests.support.custom:bounded_sequence_ratio",
        "advantage": "tests.support.custom:rank_advantages",
    }
    megatron_grpo.train(from_files := live("files", algorithm=own, **shared))

    def call(**arguments):
        """With new objects each time, as after a restart of the kernel."""
        algorithm = {
            "objective": custom.bounded_sequence_ratio,
            "advantage": lambda rewards: custom.rank_advantages(rewards),
        }
        data = {"train": datasets.Dataset.from_list(read_jsonl(prompts))}
        return megatron_grpo.train(live(data=data, rewards=[above(130)], algorithm=algorithm, **shared), **arguments)

    stopped = call(callbacks=[lambda metrics: metrics["step"] == 1])
    assert (stopped.finished, stopped.step, stopped.model_path, len(stopped.metrics)) == (False, 1, None, 1)
    assert "config.yaml cannot rebuild this run's Python objects" in caplog.text
    text = (stopped.folder / "config.yaml").read_text()
    assert text.startswith("# config.yaml cannot rebuild")
    assert "objective: tests.support.custom:bounded_sequence_ratio" in text
    assert main(["train", str(stopped.folder / "config.yaml")]) == 2
    assert "algorithm.advantage was a Python object" in capsys.readouterr().err

    run = call()
    assert "changed since the checkpoint" not in caplog.text
    assert [line["completion_ids"] for line in Run(live()).rollouts] == [
        line["completion_ids"] for line in Run(from_files).rollouts
    ]
    assert oracle.worst_error(Run(live()).weights, Run(from_files).weights)[0] == 0
    assert (run.finished, run.step, run.model_path, run.adapter_path) == (True, 3, run.folder / "model", None)
    assert run.metrics == Run(live()).metrics
    assert call() == run


def test_a_run_that_has_returned_leaves_no_weights_in_memory(live, monkeypatch):
    policies, build = [], Policy.__init__
    monkeypatch.setattr(
        Policy, "__init__", lambda self, *rest: policies.append(weakref.ref(self)) or build(self, *rest)
    )
    megatron_grpo.train(live(rollout=SHORT, train={"steps": 1}))
    assert [policy() for policy in policies] == [None]


def test_callbacks_hear_each_event_and_one_that_raises_loses_no_step(live):
    heard = []

    class Watcher:
        def on_step(self, metrics):
            heard.append(metrics.pop("step"))
            return 1  # as `file.write` would

        def on_evaluation(self, result):
            heard.append((result["set"], result["step"]))

    def broken(metrics):
        if metrics["step"] == 2:
            raise KeyError("mine")

    config = live(rollout=SHORT, data={"eval": {"few": [{"prompt": "row 77"}]}}, eval={"every": 3}, train={"steps": 4})
    with pytest.raises(KeyError, match="mine"):
        megatron_grpo.train(config, callbacks=[Watcher(), broken])
    assert Run(config).status == {"state": "stopped", "step": 2, "reason": "callback"}

    class EarlyStop(Watcher):
        def on_evaluation(self, result):
            return np.float64(result["reward"]) >= 0

    run = megatron_grpo.train(config, callbacks=[EarlyStop(), Watcher()])
    assert heard == [("few", 0), 1, 2, 3, 3, ("few", 3)]
    assert (run.step, [result["step"] for result in run.evaluations]) == (3, [0, 3])
    assert Run(config).checkpoints[-1] == "step-000003"


NOTEBOOK = """
import json, sys
import megatron_grpo

config, remark, seen = json.loads(sys.argv[1]), "more", []

class Nagging:
    def __init__(self, env_config, extras):
        self.turns = 0
    def init(self, prompt):
        return prompt, {}
    def step(self, action):
        self.turns += 1
        return {"observations": [{"role": "user", "content": remark}], "reward": len(action), "done": self.turns == 2}
    def turns_taken(self):
        return self.turns

config["data"] = {"train": [{"prompt": f"row {row}", "bonus": 7} for row in range(4)]}
config["agent"] = {"environment": Nagging}
config["rewards"] = [lambda bonus: bonus, lambda environments: [each.turns_taken() for each in environments]]
run = megatron_grpo.train(config, callbacks=[seen.append, lambda metrics: len(seen) == 2])
assert seen == run.metrics, seen
print(json.dumps([run.step, run.finished, run.metrics[-1]]))
"""


def test_ranks_that_train_starts_get_a_notebooks_objects_and_call_back_into_it(live, tiny_model):
    model = tiny_model("qwen3", eos_token_id=tuple(range(2, 261)))
    config = live(model={"path": model}, rollout=SHORT, parallel={"data": 2})
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, json.dumps(config)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    step, finished, metrics = json.loads(done.stdout.splitlines()[-1])
    assert (step, finished, metrics["turns"]) == (2, False, 2)
    assert (metrics["reward/lambda"], metrics["reward/lambda_2"]) == (7, 2)


def test_every_form_of_the_same_rows_has_one_fingerprint(live, prompts):
    rows = read_jsonl(prompts)
    table = datasets.Dataset.from_list(rows)
    forms = [
        rows,
        [rows[:4], table.select(range(4, 10))],
        table.with_format("torch"),
        table.select(range(9, -1, -1)).select(range(9, -1, -1)),
        table.rename_column("prompt", "text").with_transform(
            lambda batch: {"prompt": batch["text"], "flat": batch["flat"]}
        ),
        [row | {"flat": np.bool_(row["flat"])} for row in rows],
    ]
    assert {data_of(live(data={"train": form})).fingerprint for form in forms} == {data_of(live()).fingerprint}
    sets = datasets.DatasetDict({"a.b": table, "c": table.select([3])})
    data = data_of(live(data={"train": None, "mixture": {"own": {"path": rows}}, "eval": sets}))
    assert (len(data.train), len(data.eval["a.b"]), data.eval["c"][0].origin) == (10, 10, "<object data.eval.c>:1")


def test_a_function_is_named_after_itself_and_its_digest_follows_its_values(tmp_path, monkeypatch):
    class Grader:
        def __call__(self, completions): ...
        def judge(self, completions): ...

    (tmp_path / "by_path.py").write_text("def graded(completions): return [3]")
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, "by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    partials = [functools.partial(custom.held_up, row=row) for row in (1, 2)]
    rewards = [above(1), above(1), above(2), *partials, Grader(), Grader().judge, module.graded]
    values, objects = extract_objects({"rewards": [*rewards, custom.always_one, "exact_match"]})
    names = [reward["function"] for reward in values["rewards"]]
    assert [name.rpartition(":")[2] for name in names[2:8]] == [
        "high_tokens",
        *["held_up"] * 2,
        "Grader",
        "judge",
        "graded",
    ]
    assert names[8:] == ["tests.support.custom:always_one", "exact_match"]
    digests = [each.digest for each in objects.values()]
    assert digests[0] == digests[1]
    assert len(set(digests[1:5])) == 4
    program = "import pickle, sys; sys.exit(pickle.load(sys.stdin.buffer)([])[0])"
    assert subprocess.run([sys.executable, "-c", program], input=objects["rewards.7.function"].pickled).returncode == 3


def test_a_global_in_a_comprehension_is_part_of_the_digest():
    rewards = [eval("lambda completions: [len(c) > LIMIT for c in completions]", {"LIMIT": n}) for n in (1, 2)]
    assert len({each.digest for each in extract_objects({"rewards": rewards})[1].values()}) == 2


def test_a_cached_helper_is_part_of_the_digest():
    def reward(limit):
        helper = functools.cache(lambda: limit)
        return lambda completions: [helper()]

    assert digest(reward(1)) == digest(reward(1)) != digest(reward(2))


CELL = """
import dataclasses, enum, functools, re
import numpy as np
Mode = enum.Enum("Mode", {"A": 1, "B": 100})
@dataclasses.dataclass
class Settings:
    limit: int = 101
class Base:
    inherited = 102
    @staticmethod
    def static(): return 103
class Grader(Base):
    attribute, table, words = 104, {"a": [105]}, {"x", "y106"}
    pattern, weights, mode = re.compile("107"), np.array([108]), Mode.B
    def __init__(self): self.settings, self.own, self.me = Settings(), [109], self
    @property
    def computed(self): return 110
    @classmethod
    def made(cls): return LIMITS["a"]
    def __call__(self, completions): ...
LIMITS = {"a": 111}
grader = Grader()
rewards = [grader, grader.__call__, functools.partial(grader), lambda completions: grader(completions)]
"""


def test_the_digest_follows_every_value_that_a_reward_can_reach_and_not_its_place_in_a_notebook():
    def digests(source, cell="cell-1"):
        exec(compile(source, cell, "exec"), names := {"__name__": "__main__"})
        return [each.digest for each in extract_objects({"rewards": names["rewards"]})[1].values()]

    before = digests(CELL)
    assert digests("\n\n" + CELL, "cell-2") == before
    for number in range(100, 112):
        assert set(digests(CELL.replace(str(number), "7"))).isdisjoint(before), number


def test_a_change_in_a_file_that_a_reward_imports_is_a_change_of_the_reward(live, tmp_path):
    (tmp_path / "lib").mkdir()
    files = {"grade.py": "import os\nfrom lib import base", "lib/base.py": "from .limits import *", "lib/limits.py": ""}
    config, seen = parse_config(live(rewards=[{"function": f"{tmp_path}/grade.py:Grader"}])), []
    for change in (files, {"unused.py": ""}, {"lib/limits.py": "LIMIT = 2"}):
        for name, text in change.items():
            (tmp_path / name).write_text(text)
        seen.append(code_sources(config))
    assert seen[0] == seen[1] != seen[2]


def test_the_arrays_of_a_frame_become_lists(live):
    rows = [{"prompt": "a", "reward_model": {"ground_truth": np.array(["1", "2"])}}]
    assert data_of(merged(live(), {"data": {"train": rows}})).train[0].columns["reward_model"] == {
        "ground_truth": ["1", "2"]
    }


def test_mistakes_are_named(live):
    table, lock = datasets.Dataset.from_list([{"prompt": "a"}]), threading.Lock()
    cases = {
        "rewards.0.function is a model": {"rewards": [oracle.load(live()["model"]["path"])]},
        "data.train has the splits train; pass one": {"data": {"train": datasets.DatasetDict(train=table)}},
        "data.train is a stream": {"data": {"train": table.to_iterable_dataset()}},
        "data.eval is a DataFrame": {"data": {"eval": pd.DataFrame({"prompt": ["a"]})}},
        "<object data.train>:2: a row is a dict": {"data": {"train": [{"prompt": "a"}, "b"]}},
        "<object data.train>:2: .*prompt": {"data": {"train": [{"prompt": "a"}, {"text": "b"}]}},
        "<object data.train>:1: a resume could not recognise": {"data": {"train": [{"prompt": "a", "b": object()}]}},
        "<object data.train>: has no rows": {"data": {"train": table.select([])}},
        "rewards.0.function cannot be copied.*lock": {"rewards": [lambda completions: lock]},
        "kwargs.tool: expected a value that YAML can hold": {"rewards": [{"function": len, "kwargs": {"tool": len}}]},
    }
    for message, sections in cases.items():
        with pytest.raises(InputError, match=message):
            data_of(merged(live(), sections))
    with pytest.raises(InputError, match="name it on_evaluation"):
        megatron_grpo.train(live(), callbacks=[SimpleNamespace(on_step=print, on_evaluate=print)])
    with pytest.raises(InputError, match="TrainerCallback has other methods"):
        megatron_grpo.train(live(), callbacks=[transformers.EarlyStoppingCallback()])
