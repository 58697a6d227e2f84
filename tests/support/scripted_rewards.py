"""Rewards whose evaluations follow a script."""

import time
from pathlib import Path


def by_step(completions, metrics_file, values):
    """In an evaluation, `values[step]`."""
    path = Path(metrics_file)
    return [values[path.read_text().count("\n") if path.exists() else 0]] * len(completions)


def by_step_and_row(prompts, completions, trainer_state, values):
    """`values[step][row]` for an evaluation's prompts, `held ROW`. A text there is an error to raise."""
    value = values[trainer_state.global_step][int(prompts[0].split()[-1])] if "held" in prompts[0] else 0
    if isinstance(value, str):
        raise RuntimeError(value)
    return [value] * len(completions)


def hangs_in_evaluation(prompts, completions, trainer_state, folder):
    """While `folder` has a file named after the step. It leaves the file `hanging` there."""
    if "held" in prompts[0] and Path(folder, str(trainer_state.global_step)).exists():
        Path(folder, "hanging").touch()
        time.sleep(1000)
    return [0.0] * len(completions)
