"""Where one `data.stage` ends and the next begins, and what the earlier ones leave to it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_grpo.checkpoint.manifest import PROMPTS, Manifest, find_damage, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.data.history import PromptHistory
from megatron_grpo.errors import InputError


def stage_of(identity: Mapping[str, str]) -> int:
    return int(identity.get("stage", 1))


def begins_stage(before: Mapping[str, str], config: Config) -> bool:
    """Whether the user has raised `data.stage` since `before` was recorded."""
    return config.rollout.engine != "replay" and config.data.stage > stage_of(before)


def stage_identity(config: Config) -> dict[str, str]:
    """Which `data.stage` this is, and after which step it began. Empty for the first."""
    if config.data.stage == 1 or config.rollout.engine == "replay":
        return {}
    newest = next((manifest for _, manifest in readable_checkpoints(config.output_dir / "checkpoints")), None)
    began = 0
    if newest:
        began = newest.step if begins_stage(newest.identity, config) else int(newest.identity.get("stage_began", 0))
    return {"stage": str(config.data.stage), "stage_began": str(began)}


def require_last_stage_finished(
    config: Config, newest: Manifest | None, status: Mapping[str, Any], last_settings: Mapping[str, Any]
) -> None:
    """A stop exits with 0, so a script would go on, and a new stage cannot be taken back."""
    saved_stage = stage_of(newest.identity) if newest else 0
    launched_stage = max(saved_stage, last_settings.get("data", {}).get("stage", 0))  # it may have saved nothing yet
    stage, step = config.data.stage, newest.step if newest else 0
    if stage <= max(launched_stage, 1) or config.data.cut_stage_short or config.rollout.engine == "replay":
        return
    if status:
        is_finished = status["state"] == "finished" and status["step"] == step
    else:  # only a checkpoint was copied
        is_finished = newest is not None and step >= newest.config["train"]["steps"]
    if launched_stage < stage - 1 or not is_finished:
        unfinished = launched_stage + 1 if is_finished else max(launched_stage, 1)
        raise InputError(
            f"data.stage is {stage}, but stage {unfinished} of the run in {config.output_dir} is not finished: "
            f"it has saved {step} step(s). Run that stage's command to its end, or set data.cut_stage_short=true to "
            f"begin stage {stage} from there"
        )


def read_history(checkpoints: Iterable[tuple[Path, Manifest]]) -> PromptHistory:
    """From the first of them that has it whole."""
    for path, manifest in checkpoints:
        if PROMPTS in manifest.files and not find_damage(path, manifest, [PROMPTS]):
            return PromptHistory.read(path / PROMPTS)
    return PromptHistory()
