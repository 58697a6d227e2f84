"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.logs import METRICS, read_records


@dataclass(frozen=True)
class Run:
    """A run as it stood when `train` returned, with what earlier launches trained."""

    folder: Path
    finished: bool  # False: it was stopped, and the same call resumes it
    step: int
    model_path: Path | None  # once it has finished, unless it leaves only an adapter
    adapter_path: Path | None  # once it has finished, with LoRA
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]] = field(repr=False)  # and of eval.jsonl

    @classmethod
    def read(cls, path: Path, has_model: bool, has_adapter: bool) -> Self:
        folder = RunFolder(path)
        status = folder.read_status()
        finished = status.get("state") == "finished"
        return cls(
            folder=path,
            finished=finished,
            step=status.get("step", 0),
            model_path=folder.model if finished and has_model else None,
            adapter_path=folder.adapter if finished and has_adapter else None,
            metrics=list(read_records(path / METRICS)),
            evaluations=folder.read_evaluations(),
        )
