"""`megatron-grpo fetch`: put a config's model and data into the Hugging Face cache, for nodes with no network."""

import argparse
import logging
import os
from pathlib import Path

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config

logger = logging.getLogger(__name__)

add_arguments = add_config_arguments


def run(options: argparse.Namespace) -> None:
    fetch(load_config(options.config, options.overrides))


def fetch(config: Config) -> None:
    """By opening them as a run does, so that nothing that it asks for is missing."""
    from megatron_grpo.data import load_data
    from megatron_grpo.models import open_model

    if config.rollout.engine != "replay":
        load_data(config.data, config.seed)
    logger.info("the data is readable, and the model is in %s", open_model(config.model.path).folder)


def offline_variables() -> dict[str, str]:
    """With these a job reads this machine's caches, even in a container with another home, and never the hub."""
    from huggingface_hub import constants

    datasets = os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets")
    caches = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_DATASETS_CACHE": datasets}
    return {"HF_HUB_OFFLINE": "1"} | {name: os.path.abspath(path) for name, path in caches.items()}
