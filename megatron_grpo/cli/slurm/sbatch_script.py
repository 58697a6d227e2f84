"""Fill launch/slurm.sbatch from a config: its #SBATCH lines and its settings. The rest stays as it is."""

import os
import re
import shlex
import sys
from pathlib import Path

from megatron_grpo.cli.fetch import offline_variables
from megatron_grpo.cli.slurm_job import job_folder
from megatron_grpo.config import Config, dump_config
from megatron_grpo.errors import InputError

_TEMPLATE = Path(__file__).parents[2] / "launch" / "slurm.sbatch"
_END = "END_OF_CONFIG"  # no line of dumped YAML is one bare word


def fill_script(config: Config, verify: bool = False) -> str:
    shebang, *lines = _TEMPLATE.read_text(encoding="utf-8").splitlines()
    lines = [line for line in lines if not line.startswith("#SBATCH")]
    start = next(index for index, line in enumerate(lines) if line.startswith("# Settings."))
    task = ["task=(verify --full)"] if verify else []
    lines[start + 1 : lines.index("# End of settings.")] = task + _settings(config)
    return "\n".join([shebang, *map(_directive, _options(config)), *lines, ""])


def _options(config: Config) -> list[str]:
    slurm = config.slurm
    given = {option.partition("=")[0] for option in slurm.options}
    options = [f"--job-name={config.output_dir.name}", f"--nodes={slurm.nodes}", "--ntasks-per-node=1"]
    # Some sites want GPUs asked for by type, or through --gres.
    if slurm.gpus_per_node and not given & {"--gres", "--gpus", "--gpus-per-node", "--gpus-per-task"}:
        options.append(f"--gpus-per-node={slurm.gpus_per_node}")
    options.append(f"--cpus-per-task={slurm.cpus_per_node}" if slurm.cpus_per_node else "--exclusive")
    if not slurm.cpus_per_node and not given & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
        options.append("--mem=0")
    options += [f"--{key}={value}" for key in ("time", "partition", "account") if (value := getattr(slurm, key))]
    options.append(f"--signal=B:USR1@{slurm.warning}")
    options.append("--no-requeue" if config.checkpoint.every is None else "--requeue")
    if "--output" not in given:
        if "\\" in (folder := str(job_folder(config))):
            raise InputError(f"output_dir: SLURM cannot write a log under {config.output_dir}: it has a backslash")
        options.append(f"--output={folder.replace('%', '%%')}/%j.log")
    return [*options, "--open-mode=append", *slurm.options]


def _directive(option: str) -> str:
    """sbatch splits these lines by rules of its own: quotes group, a backslash escapes, and nothing expands."""
    if not option.isprintable():
        raise InputError(f"sbatch cannot take {option!r}: it has a control character")
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _settings(config: Config) -> list[str]:
    """The config travels in the script, so that a later edit of its files cannot reach a queued job."""
    folder = str(config.output_dir)
    if os.path.expandvars(folder) != folder:
        raise InputError(f"output_dir: the job would read part of {folder} as an environment variable")
    slurm, jobs = config.slurm, shlex.quote(str(job_folder(config)))
    python = [slurm.python] if isinstance(slurm.python, str) else slurm.python or [sys.executable]
    variables = offline_variables() if slurm.offline else {}
    return [
        "set -e",
        f"python=({shlex.join(python)})",
        f"srun_options=({shlex.join(slurm.srun_options)})",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        *filter(None, [slurm.setup.rstrip()]),
        f"mkdir -p {jobs}",
        f'run=({jobs}/"$SLURM_JOB_ID.yaml")',
        f"cat >\"${{run[0]}}\" <<'{_END}'",
        dump_config(config).rstrip("\n"),
        _END,
    ]
