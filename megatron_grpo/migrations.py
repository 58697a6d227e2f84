"""All that knows how earlier versions stored a run. It gives plain values in today's form, and changes no file."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from megatron_grpo.config import Config
from megatron_grpo.config.secrets import without_secrets
from megatron_grpo.config.sections.training import ModelConfig

logger = logging.getLogger(__name__)

# Each key with its earlier default and today's. Going from one to the other is no change of the user's.
CHANGED_DEFAULTS = [
    ("agent.concurrency", 256, None),
    ("checkpoint.best_mode", "max", None),
    ("rollout.bucket_mib", 128, None),
    ("rollout.max_sequences", 256, None),
    ("train.micro_batch_tokens", 4096, "auto"),
]


def upgrade_manifest(stored: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The fields of a `checkpoint.json`, with those that it lacks worked out."""
    values = {"first_draw": 0, "sources": {}, **stored, "config": upgrade_settings(stored["config"])}
    if values.get("untrained") is None:  # format 1 saved only once all of its latest draws had finished
        values["untrained"] = list(range(values["next_draw"] - _count_groups(checkpoint), values["next_draw"]))
    if (adapter := values.get("adapter")) and not adapter.get("origin"):
        values["adapter"] = adapter | {"origin": _adapter_origin(values["identity"], values["config"])}
    return values


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with the keys that have been added since, and with stars for any secret that they hold."""
    settings: dict[str, Any] = without_secrets(stored)
    with suppress(ValidationError):
        return Config.model_validate(settings).model_dump(mode="json")
    for name, field in Config.model_fields.items() if settings else ():  # a rule has become stricter
        default = ModelConfig(path="unknown") if name == "model" else field.default  # that section has no default
        if isinstance(default, BaseModel) and isinstance(section := settings.get(name, {}), dict):
            settings[name] = default.model_dump(mode="json") | section
    return settings


def settings_without_ledger(run: Path, of_last_step: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Version 0.1 left its settings in its last checkpoint, or else in a config.yaml that may have been edited."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        return next(iter(of_last_step), None) or dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    return {}


def is_config_of_a_run(path: Path) -> bool:
    """With no ledger to list it, a run's own config.yaml is known by its look: all sections, and no comment."""
    return path.is_file() and bool(re.fullmatch(rb"(?s)seed: \d+\n(?!.*(\n| )# ).*\nslurm:\n.*", path.read_bytes()))


def date_without_ledger(manifest_file: Path) -> datetime:
    """Version 0.1 recorded no date for the run."""
    return datetime.fromtimestamp(manifest_file.stat().st_mtime)


def is_merged_by_its_run(model: Path, settings: Mapping[str, Any], adapter: str) -> bool:
    """An earlier `model/` does not say what is in it: its run's adapter, and so the one that the run started from."""
    started_from = settings.get("lora", {}).get("path")
    return adapter == started_from or Path(adapter).resolve() == (model.parent / "adapter").resolve()


def advice_on_changed_prompts(sources: Mapping[str, str], run: Path) -> str:
    """The end of the refusal of a run's prompts, if version 0.1 began it. That recorded no `sources`."""
    advice = (
        ". If you changed nothing, the version that began the run misread some rows, such as a second header. "
        f"Finish it with that version, or keep its weights: `megatron-grpo export {run} FOLDER`, "
        "and start a run in another output_dir with model.path=FOLDER"
    )
    return "" if sources else advice


def warn_of_newer_rule(problem: object) -> None:
    """A run that began before a rule was made may go on, as mending the problem would change its identity."""
    logger.warning("the run goes on as it began, but a new one would be refused: %s", problem)


def warn_of_unrecorded_prompts(step: int) -> None:
    logger.warning(
        "an earlier version saved step %d with no record of its prompts, so eval_split may hold out some that "
        "it trained on; data.eval gives a set of your own",
        step,
    )


def _count_groups(checkpoint: Path) -> int:
    with suppress(OSError, ValueError, KeyError, TypeError), (checkpoint / "ahead.jsonl").open("rb") as lines:
        return len({json.loads(line)["group"] for line in lines})
    return 0  # the file is damaged, and its checksum will say so


def _adapter_origin(identity: Mapping[str, str], settings: Mapping[str, Any]) -> str:
    from megatron_grpo.models.storage.lineage import Lineage  # which brings torch with it

    if settings["lora"]["path"]:
        return identity["lora"]
    return Lineage.of_new(identity["weights"], identity["lora"], settings["seed"]).origin
