"""A reward whose evaluations follow a script."""

from pathlib import Path


def by_step(completions, metrics_file, values):
    """In an evaluation, `values[step]`."""
    path = Path(metrics_file)
    return [values[path.read_text().count("\n") if path.exists() else 0]] * len(completions)
