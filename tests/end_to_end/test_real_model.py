"""SmolLM2-135M and granite-4.0-350m, which the first run downloads, and the installed package."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from megatron_grpo.models import open_model
from tests.support import ROOT, oracle
from tests.support.layouts import credited_records, on_layout
from tests.support.recorded import read_jsonl, replay_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = ["17 + 5 = 22.", "Twenty-two, since seventeen and five make twenty-two.", "22"]


def _logprobs_by_sequence(build, config, records):
    learner = build(config)
    (part,) = learner.prepare(credited_records(learner, records))
    results = zip(part.batches, learner.policy.logprobs(part.batches), strict=True)
    return {
        sequence: values.tolist()
        for batch, logprobs in results
        if logprobs is not None
        for sequence, values in zip(batch.episodes, logprobs.split(batch.lengths), strict=True)
    }


@pytest.mark.slow
def test_logprobs_match_transformers():
    folder = str(open_model(MODEL).folder)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), oracle.load(folder)
    chat = [{"role": "user", "content": "What is 17 + 5?"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    records = [
        {"step": 1, "group": 0, "prompt_ids": prompt, "completion_ids": [*tokenizer.encode(answer), 2], "reward": 0}
        for answer in ANSWERS
    ]
    with torch.no_grad():
        expected = [oracle.forward(model, record)[0] for record in records]
    for parallel in ({}, {"tensor": 3}, {"pipeline": 2}):
        config = replay_config(folder, parallel=parallel)
        actual = on_layout(config, _logprobs_by_sequence, config, records)[-1]
        error = max((torch.tensor(actual[index]) - row).abs().max().item() for index, row in enumerate(expected))
        print(parallel, f"largest error {error:.1e}")
        assert error < 1e-4


@pytest.mark.slow
def test_the_tool_quick_start_calls_its_tool_and_trains_what_it_sampled(tmp_path):
    shorter = ["train.steps=1", "rollout.prompts_per_step=1", "rollout.group_size=4", "data.eval_split=1"]
    command = [sys.executable, "-m", "megatron_grpo", "train", "tools_quickstart", *shorter]
    subprocess.run(command, cwd=tmp_path, check=True)
    (step,) = read_jsonl(tmp_path / "runs/tools_quickstart/metrics.jsonl")
    assert (step["turns"], step["tool_calls"], step["tool_failures"]) == (2, 1, 0)
    assert step["reward"] > 0
    assert step["logprob_gap"] < 1e-4
    assert len(read_jsonl(tmp_path / "runs/tools_quickstart/rollouts/step-000001.jsonl")) == 4  # a row for each episode
    shutil.rmtree(tmp_path / "runs")


def install(source, folder):
    """Into a new environment that borrows this one's dependencies, but not its editable copy of the package."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([folder / "bin/pip", "install", "-q", "--no-deps", "--ignore-installed", source], check=True)
    where = subprocess.check_output(
        [folder / "bin/python", "-c", "import megatron_grpo as m; print(m.__file__)"], cwd=folder
    )
    assert Path(where.decode().strip()).is_relative_to(folder)
    files = {path.relative_to(packages) for path in (packages / "megatron_grpo").rglob("*")}
    for linked in ("configs", "launch"):
        assert {"megatron_grpo" / path.relative_to(ROOT) for path in (ROOT / linked).rglob("*")} <= files
    return folder / "bin/megatron-grpo"


def train_quick_start(command, folder, *overrides):
    done = subprocess.run([command, "train", "quickstart", *overrides], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture
def checkout(tmp_path):
    """The working tree, as a repository of its own."""
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "-z"], cwd=ROOT, text=True)
    for name in filter(lambda name: name and (ROOT / name).exists(), names.split("\0")):
        (copy := tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *command], cwd=tmp_path / "checkout", check=True)
    return tmp_path / "checkout"


@pytest.mark.install
def test_the_quick_start_learns_from_a_wheel(checkout, tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout], check=True, capture_output=True
    )
    command = install(next((tmp_path / "dist").glob("*.whl")), tmp_path / "env")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # CI's other lane needs the cores that idle threads would spin on
    assert "kernels: C++" in train_quick_start(command, tmp_path)
    before, after = (result["pass@1"] * 64 for result in read_jsonl(tmp_path / "runs/quickstart/eval.jsonl"))
    assert before < 24
    assert after >= 48
    assert max(line["logprob_gap"] for line in read_jsonl(tmp_path / "runs/quickstart/metrics.jsonl")) < 1e-4
    shutil.rmtree(tmp_path / "runs")


@pytest.mark.install
def test_the_quick_start_runs_from_a_git_install_with_no_compiler(checkout, tmp_path, monkeypatch):
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, "/no/such/compiler")
    command = install(f"git+file://{checkout}", tmp_path / "env")
    shorter = ["train.steps=1", "data.eval_split=2", "checkpoint.every=null"]
    assert "kernels: torch (the C++ kernels do not load" in train_quick_start(command, tmp_path, *shorter)
    assert (tmp_path / "runs/quickstart/model/model.safetensors").is_file()
    shutil.rmtree(tmp_path / "runs")
