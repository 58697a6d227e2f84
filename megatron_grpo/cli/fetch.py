"""`megatron-grpo fetch`: put a config's models and data into the Hugging Face cache, for nodes with no network."""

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
    """Open the data and the models as a run does, so that nothing that it asks for is missing."""
    from megatron_grpo.data import load_data
    from megatron_grpo.rewards.workers.calls import RunContext
    from megatron_grpo.rewards.workers.factories import make_function
    from megatron_grpo.session.models import open_frozen, open_policy

    if config.rollout.engine != "replay":
        load_data(config.data, config.seed, for_sft=config.is_supervised)
    source = open_policy(config, None, weights=True)
    logger.info("the data is readable, and the model is in %s", source.home)
    for role, model in open_frozen(config, source, None, weights=True).items():
        logger.info("the %s is in %s", role, model.home)
    for reward in config.rewards:
        if reward.function == "reward_model" and config.rollout.engine != "replay":
            on_cpu = reward.kwargs | {"device": "cpu", "dtype": "bfloat16"}  # a login node may have no GPU
            make_function(reward.model_copy(update={"kwargs": on_cpu}), RunContext())
            logger.info("the reward model %s is readable", reward.kwargs["path"])


def offline_variables() -> dict[str, str]:
    """With these a job reads this machine's caches, even in a container with another home, and never the hub."""
    from huggingface_hub import constants

    datasets = os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets")
    caches = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_DATASETS_CACHE": datasets}
    return {"HF_HUB_OFFLINE": "1"} | {name: os.path.abspath(path) for name, path in caches.items()}
