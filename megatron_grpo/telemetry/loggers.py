"""Optional copies of the metrics, for TensorBoard and Weights & Biases. Nothing is on by default."""

import importlib.util
import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from megatron_grpo.config import Config
from megatron_grpo.config.sections.reporting import LoggingConfig
from megatron_grpo.errors import InputError, writing


class Logger(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record the finite numbers among the values. It may be called more than once for a step."""

    def close(self) -> None: ...


def require_loggers(config: LoggingConfig) -> None:
    """Refuse a config that asks for a logger which is not installed."""
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if not getattr(config, key):
            continue
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:  # with no origin, it is only a folder of logs by that name
            raise InputError(f"logging.{key} needs `pip install {package}`")


def open_loggers(config: Config, done: int = 0) -> list[Logger]:
    """Open the loggers that the config asks for, in a run that goes on after `done` steps."""
    require_loggers(config.logging)
    loggers: list[Logger] = []
    if config.logging.wandb_project:
        loggers.append(_WeightsAndBiases(config))
    if config.logging.tensorboard:
        loggers.append(_TensorBoard(config.output_dir, done))
    return loggers


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float) and key != "step"}
    return {key: value for key, value in numbers.items() if math.isfinite(value)}


class _TensorBoard:
    """Writes events itself, as a SummaryWriter's own thread would meet a full disk with a traceback."""

    def __init__(self, output_dir: Path, done: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._path = output_dir / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        # Hide what an earlier attempt logged for the steps that come again.
        self._write(step=done + 1 if done else 0, session_log={"status": SessionLog.START})

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in _numbers(values).items()]
        self._write(step=step, summary={"value": scalars})

    def close(self) -> None:
        pass

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class _WeightsAndBiases:
    def __init__(self, config: Config) -> None:
        import wandb

        id_file = config.output_dir / "wandb_id"  # a resumed run carries on in the same charts
        with writing(id_file):
            config.output_dir.mkdir(parents=True, exist_ok=True)
            if not id_file.is_file() or not id_file.stat().st_size:  # a full disk leaves it empty
                id_file.write_text(uuid.uuid4().hex[:16])
        self._folder = config.output_dir / "wandb"
        try:
            with writing(self._folder):
                self._run = wandb.init(
                    project=config.logging.wandb_project,
                    name=config.output_dir.name,
                    id=id_file.read_text().strip(),
                    resume="allow",
                    dir=config.output_dir,
                    config=config.model_dump(mode="json"),
                )
        except wandb.Error as error:
            raise InputError(f"logging.wandb_project: {error} (WANDB_MODE=offline needs no account)") from error
        # Not W&B's own step, which drops the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with writing(self._folder):
            self._run.log({**_numbers(values), "step": step})

    def close(self) -> None:
        with writing(self._folder):
            self._run.finish()
