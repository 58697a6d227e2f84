import importlib.util
import math

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.telemetry.loggers import open_loggers


def configure(folder, **logging):
    return parse_config({"extends": "countdown", "output_dir": folder, "logging": logging})


def test_nothing_is_on_by_default(tmp_path):
    assert open_loggers(configure(tmp_path)) == []


@pytest.mark.parametrize(
    ("setting", "package"), [({"tensorboard": True}, "tensorboard"), ({"wandb_project": "p"}, "wandb")]
)
def test_a_missing_package_is_named(tmp_path, monkeypatch, setting, package):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        open_loggers(configure(tmp_path, **setting))


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (logger,) = open_loggers(configure(tmp_path, tensorboard=True))
    logger.log(3, {"reward": 0.5, "kl": None, "loss": math.nan, "updates": [1]})
    logger.close()
    written = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert written.Tags()["scalars"] == ["reward"]
    assert [(event.step, event.value) for event in written.Scalars("reward")] == [(3, 0.5)]


def test_tensorboard_shows_a_repeated_step_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for done in (0, 1):
        (logger,) = open_loggers(configure(tmp_path, tensorboard=True), done)
        for step in range(done + 1, 4):
            logger.log(step, {"attempt": done})
        logger.close()
    written = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in written.Scalars("attempt")] == [(1, 0), (2, 1), (3, 1)]


def test_weights_and_biases_offline_keeps_its_id_on_resume(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    ids = []
    try:
        for step in (1, 2):
            (logger,) = open_loggers(configure(tmp_path, wandb_project="test"))
            logger.log(step, {"reward/own_name": 0.5})
            ids.append(wandb.run.id)
            logger.close()
    finally:
        wandb.teardown()
    assert ids[0] == ids[1]
    assert b"reward/own_name" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
