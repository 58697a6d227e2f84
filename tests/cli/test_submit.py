"""`submit --dry-run`, and the scripts' own checks. No SLURM and no root."""

import os
import shlex
import subprocess

import pytest

from megatron_grpo.cli.main import main
from megatron_grpo.config import load_config
from megatron_grpo.parallel.placement import place
from tests.support.cluster.namespace import LAUNCH, ROOT

CONFIG = """\
output_dir: run
model: {path: some/model}
data: {train: prompts.jsonl}
rewards: [{function: math_answer}]
slurm: {nodes: 2, time: 12:00:00}
"""
END_OF_SETTINGS = "# End of settings.\n"
VLLM = "rollout.engine=vllm"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "prompts.jsonl").touch()
    (path := tmp_path / "config.yaml").write_text(CONFIG)
    return str(path)


@pytest.fixture
def dry_run(config, capsys):
    def script(*overrides):
        assert main(["submit", config, "--dry-run", *overrides]) == 0
        return capsys.readouterr().out

    return script


def options(script):
    header = script.partition("\n#\n")[0].splitlines()[1:]
    return [word for line in header for word in shlex.split(line.removeprefix("#SBATCH "))]


def test_a_dry_run_prints_the_shipped_script_and_writes_nothing(dry_run, tmp_path):
    script = dry_run()
    assert options(script) == [
        "--job-name=run",
        "--nodes=2",
        "--ntasks-per-node=1",
        "--gpus-per-node=8",
        "--exclusive",
        "--mem=0",
        "--time=12:00:00",
        "--signal=B:USR1@600",
        "--requeue",
        f"--output={tmp_path}/run/slurm/%j.log",
        "--open-mode=append",
    ]
    assert script.split(END_OF_SETTINGS)[1] == (LAUNCH / "slurm.sbatch").read_text().split(END_OF_SETTINGS)[1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "present", "absent"),
    [
        ("slurm.cpus_per_node=16", "--cpus-per-task=16", "--exclusive"),
        ("slurm.gpus_per_node=0", "--exclusive", "--gpus-per-node=0"),
        ("slurm.options=[--gres=gpu:h100:8]", "--gres=gpu:h100:8", "--gpus-per-node=8"),
        ("slurm.options=[--mem-per-cpu=4G]", "--mem-per-cpu=4G", "--mem=0"),
        ("slurm.time=2-00:00:00", "--time=2-00:00:00", "--time=12:00:00"),
        ("slurm.account=my lab's", "--account=my lab's", "--account=my"),
        ("checkpoint.every=null", "--no-requeue", "--requeue"),
    ],
)
def test_keys_become_options(dry_run, override, present, absent):
    given = options(dry_run(override))
    assert present in given
    assert absent not in given


@pytest.mark.parametrize("text", ["a b", 'it\'s "so"', "$(touch ran) `touch ran` $1", "100%j #", "é; touch ran"])
def test_paths_and_overrides_reach_the_job_as_text(dry_run, config, tmp_path, text):
    prompt = f"{text} $HOME \\ \nEND_OF_CONFIG\n#SBATCH --nodes=9\ntouch ran\n"
    overrides = (f"output_dir={tmp_path / text}", f"data.system_prompt={prompt}", "slurm.setup=echo set up")
    script = dry_run(*overrides)
    assert f"--output={tmp_path}/{text.replace('%', '%%')}/slurm/%j.log" in options(script)
    until_slurm = script.partition("mapfile")[0] + 'printf "%s\\n" "$output_dir" "$config"'
    job = os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(["bash", "-c", until_slurm], env=job, cwd=tmp_path, text=True)
    greeting, output_dir, job_config = output.splitlines()
    assert (greeting, output_dir) == ("set up", str(tmp_path / text))
    assert load_config(job_config) == load_config(config, overrides)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["output_dir=a\nb"], "output_dir: a SLURM job cannot use"),
        (["output_dir=a\\b"], "it has a backslash"),
        (["slurm.partition=a\ntouch ran"], "it has a control character"),
        (["slurm.time=12:00"], "not hours:minutes:seconds"),
        (["slurm.time=43200"], "not hours:minutes:seconds"),
        (["slurm.time=00:10:00"], "leaves none to train"),
        (["slurm.options=[--qos high]"], "write --name or --name=value"),
        (["slurm.options=[--nodes=3]"], "set slurm.nodes"),
        (["slurm.srun_options=[--container-image IMAGE]"], "write --name or --name=value"),
        (["slurm.srun_options=[--ntasks=8]"], "the job places its own steps"),
        (["slurm.python=[]"], "slurm.python"),
        (["slurm.ranks_per_node=9"], "needs a GPU for each rank"),
        (["parallel.tensor=3"], "2 node(s) with 8 rank(s) each: TP 3"),
        (["slurm.vllm_nodes=1"], "needs rollout.engine: vllm"),
        ([VLLM, "slurm.vllm_nodes=2"], "leaves none of the job's 2 node(s)"),
        ([VLLM, "slurm.vllm_nodes=1", "vllm.colocate=true"], "vllm.colocate cannot be set"),
        ([VLLM, "slurm.vllm_nodes=1", "vllm.tensor=16"], "a node has 8"),
        ([VLLM], "the trainer leaves 0"),
        (["data.eval=held_out.jsonl"], "held_out.jsonl: no such file"),
        (["rewards.0.function=grader.py:f"], "grader.py: no such file"),
        (["rewards.0.function=math_anwser"], "did you mean math_answer"),
        (["model.path=./nowhere"], "nowhere: no such file"),
        (["rewards=[{function: reward_model, kwargs: {path: ./ranker}}]"], "ranker: no such file"),
        ([VLLM, "slurm.ranks_per_node=4"], "other nodes cannot reach"),
    ],
)
def test_mistakes_are_refused_before_the_queue(config, capsys, overrides, cause):
    assert main(["submit", config, "--dry-run", *overrides]) == 2
    output = capsys.readouterr()
    assert cause in output.err
    assert not output.out


def test_a_file_that_the_job_brings_need_not_be_here(dry_run):
    assert "cp -r" in dry_run("data.train=/node-scratch/data/train.jsonl", "slurm.setup=cp -r data /node-scratch/")


def test_one_node_leaves_vllm_the_gpus_that_the_layout_does_not_take(config):
    at = place(load_config(config, [VLLM, "slurm.nodes=1", "parallel={tensor: 2, data: 3}"]), nodes=1, gpus=8)
    assert at.ranks_per_node == 6


@pytest.mark.parametrize("name", ["qwen3_8b_1node", "qwen3_32b_4nodes", "qwen3_30b_a3b_3nodes"])
def test_a_hardware_recipe_can_be_submitted(name, capsys):
    assert main(["submit", name, "--dry-run"]) == 0
    assert "--gpus-per-node=8" in capsys.readouterr().out


def test_submitting_without_slurm_says_so(config, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["submit", config]) == 2
    assert "sbatch is not on PATH" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "set NODES"),
        ({"NODES": "2", "NODE_RANK": "2"}, "from 0 to 1"),
        ({"NODES": "2", "NODE_RANK": "1"}, "set MASTER_ADDR"),
    ],
)
def test_multi_node_names_the_variable_that_is_wrong(variables, cause):
    environment = {"PATH": os.environ["PATH"], **variables}
    result = subprocess.run([LAUNCH / "multi_node.sh", "quickstart"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert cause in result.stderr


@pytest.mark.cluster
def test_shellcheck_passes_the_scripts_and_a_filled_one(dry_run, tmp_path):
    (filled := tmp_path / "filled.sbatch").write_text(dry_run("slurm.setup=module load cuda", "slurm.offline=true"))
    scripts = [*LAUNCH.iterdir(), *ROOT.glob("scripts/install_[cp]*.sh"), ROOT / ".ci" / "run", filled]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
