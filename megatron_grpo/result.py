"""What `train` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from megatron_grpo.outputs.folder import RunFolder


@dataclass(frozen=True)
class Run:
    """A run as it stood when `train` returned, with what earlier launches trained."""

    folder: Path
    finished: bool  # False: it was stopped, and the same call resumes it
    step: int
    model_path: Path | None  # once it has finished
    adapter_path: Path | None  # likewise, with LoRA
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(repr=False)  # and of eval.jsonl

    @classmethod
    def read(cls, path: Path, has_adapter: bool) -> Self:
        folder = RunFolder(path)
        status = folder.read_status()
        finished = status.get("state") == "finished"
        return cls(
            folder=path,
            finished=finished,
            step=status.get("step", 0),
            model_path=folder.model if finished else None,
            adapter_path=folder.adapter if finished and has_adapter else None,
            metrics=_records(path / "metrics.jsonl"),
            evaluations=_records(path / "eval.jsonl"),
        )


def _records(log: Path) -> list[dict[str, Any]]:
    """The run's own lines. A user may have written notes between them."""
    lines = log.read_bytes().splitlines() if log.exists() else []
    return [json.loads(line) for line in lines if line.startswith(b'{"step": ')]
