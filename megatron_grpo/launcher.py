"""`megatron_grpo.train` and `evaluate`: run a config in this process, or on as many local ranks as its layout needs."""

import functools
import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_grpo.config import Config, dump_config, load_config, parse_config
from megatron_grpo.config.objects import extract_objects
from megatron_grpo.config.sections.training import TrainConfig
from megatron_grpo.errors import InputError, writing
from megatron_grpo.parallel.environment import is_rank
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.spawn import launchers_listener, run_local_ranks
from megatron_grpo.telemetry.callbacks import Callbacks, Listener
from megatron_grpo.usercode.passed_objects import sharing

if TYPE_CHECKING:
    from megatron_grpo.parallel.world import World
    from megatron_grpo.result import Run

GivenConfig = Config | Mapping[str, Any] | str | os.PathLike[str]


def train(config: GivenConfig, *, callbacks: Iterable[Any] = ()) -> "Run":
    """Train, or resume. `config` is a YAML file, a shipped config's name, a mapping with the same keys, or a Config.

    In a mapping, data may be a `datasets.Dataset` or a list of dicts, and a function may be the object itself.
    A callback is a function of each step's metrics, or an object with `on_step` or `on_evaluation`. It runs in this
    process, and stops the run by returning True.

    Under torchrun, call it on every rank; a failure there ends the process, because its peers may be blocked.
    """
    listener = Callbacks(callbacks)
    with _resolving(config) as resolve:
        launch_training(resolve, listener or None)
    listener.raise_if_failed()

    from megatron_grpo.result import Run

    return Run.read(resolve().output_dir, resolve().writes_model, resolve().lora.is_on)


def evaluate(config: GivenConfig, *, checkpoint: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Evaluate `model.path` in this process, and return a result for each evaluation set. `config` is as for `train`.

    `checkpoint` is a checkpoint's path, or "best" or "latest" for one of `output_dir`.
    Under torchrun, call it on every rank: they share out the prompts, and all get the results.
    """
    with _resolving(config) as resolve:
        given = resolve()
        if given.rollout.engine == "replay" or not given.data.evaluated:
            raise InputError("there is nothing to evaluate: it needs data.eval or data.eval_split, and an engine")

        from megatron_grpo.parallel.world import join_world
        from megatron_grpo.session.eval_job import evaluate_without_trainer

        with join_world(given.train.timeout) as world:
            return evaluate_without_trainer(given, world, None if checkpoint is None else os.fspath(checkpoint))


@contextmanager
def _resolving(config: GivenConfig) -> Iterator[Callable[[], Config]]:
    """Within the block, the run's processes can load the Python objects that `config` holds."""
    values, objects = extract_objects(config) if isinstance(config, Mapping) else ({}, {})

    @functools.cache
    def resolve() -> Config:
        if isinstance(config, Config):
            return config
        return parse_config(values) if isinstance(config, Mapping) else load_config(os.fspath(config))

    with sharing(objects) if objects else nullcontext():
        yield resolve
    gc.collect()  # the run's weights and process groups are in cycles, and a notebook's next run needs their room


def launch_training(resolve: Callable[[], Config], listener: Listener | None = None) -> None:
    started = time.time()

    def job(config: Config, world: "World") -> None:
        with _first_import_of("megatron.core"):
            from megatron_grpo.trainer import run_training

        run_training(config, world, started, listener or launchers_listener())

    launch(resolve, job, ["train"], listener)


def launch(
    resolve: Callable[[], Config],
    job: Callable[[Config, "World"], None],
    command: Sequence[str],
    listener: Listener | None = None,
) -> None:
    """Run `job` on every rank. Ranks that have to be started run `command` with the resolved config."""
    config = None
    # Ranks read a faulty config again after they have met, so that its mistake is reported once.
    with suppress(InputError, OSError) if is_rank() else nullcontext():
        config = resolve()
    if config and not is_rank() and (size := Layout.resolve(config.parallel).world_size) > 1:
        with tempfile.TemporaryDirectory(prefix="megatron-grpo-") as scratch:
            with writing(path := Path(scratch) / "config.yaml"):
                path.write_text(dump_config(config), encoding="utf-8")
            run_local_ranks([*command, str(path)], size, listener)
        return
    with _first_import_of("torch"):
        from megatron_grpo.parallel.world import join_world

    with join_world((config.train if config else TrainConfig()).timeout) as world:
        job(config or resolve(), world)


@contextmanager
def _first_import_of(package: str) -> Iterator[None]:
    """Keep the cycle collector off a large package's objects. They never die, and walking them takes seconds."""
    if package in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
