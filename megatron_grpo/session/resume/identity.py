"""What must stay the same for a run to go on, and how a new `data.stage` may change its prompts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_grpo.checkpoint.manifest import PROMPTS, Manifest, find_damage, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.data.overlap import PromptHistory
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import advice_on_changed_prompts, warn_of_unrecorded_prompts

_SUBJECTS = {
    "weights": "the weights at model.path",
    "config.json": "config.json at model.path, or model.rope_scaling,",
    "lora": "the lora section (whether it is on, its rank, alpha or targets, or the adapter at its path)",
    "lora tokenizer": "the tokenizer or chat template at lora.path",
    "data": "the training prompts (data.train or data.mixture, or a setting that builds, holds out or drops its rows)",
    "replay": "the replayed rollouts that it has trained on",
}
_UNSET = {"lora": "", "quantize": "none"}


def check_resumed_data(manifest: Manifest, config: Config) -> None:
    """Refuse a change that would miscount `train.epochs`."""
    size = manifest.config["rollout"]["prompts_per_step"]
    if begins_stage(manifest.identity, config):
        if config.data.eval_split and PROMPTS not in manifest.files:
            warn_of_unrecorded_prompts(manifest.step)
    elif config.train.epochs and config.rollout.engine != "replay" and config.rollout.prompts_per_step != size:
        raise InputError(
            f"train.epochs counted this run's steps at {size:,} prompts each. To go on with another "
            "rollout.prompts_per_step, set train.epochs=null and train.steps"
        )


def require_same_tower(manifest: Manifest, config: Config) -> None:
    if (before := manifest.config["model"]["vision"]) != config.model.vision:
        raise InputError(
            f"cannot continue the run in {config.output_dir}: it began with model.vision={before}, and its checkpoints "
            "hold the optimizer's state for that. Put that back, or export it and start a run in another output_dir"
        )


def require_same(
    before: Mapping[str, str], now: Mapping[str, str], output_dir: Path, sources: Mapping[str, str]
) -> None:
    """Refuse to go on with another identity. `sources` were recorded with `before`."""
    before, now = {**_UNSET, **before}, {**_UNSET, **now}
    stage, stage_now = stage_of(before), stage_of(now)
    before.pop("stage", None)
    if "data" in now and stage_now < stage:
        raise InputError(f"cannot continue the run in {output_dir}: it is at data.stage {stage}, not {stage_now}")
    if stage_now > stage:
        before.pop("data", None)
    before.pop("stage_began", None)
    if changed := [key for key in before if now.get(key, before[key]) != before[key]]:
        named = _SUBJECTS | {"quantize": f"model.quantize (it was {before['quantize']})"}
        subjects = " and ".join(named.get(key, f"{key} at model.path") for key in changed)
        advice = "Put that back, or choose another output_dir"
        if changed == ["data"]:
            advice += f". To go on with the new prompts, set data.stage={stage + 1}"
            advice += advice_on_changed_prompts(sources, output_dir)
        raise InputError(f"cannot continue the run in {output_dir}: {subjects} changed since it began. {advice}")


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
    """The record of prompts in the first of these checkpoints that has it whole."""
    for path, manifest in checkpoints:
        if PROMPTS in manifest.files and not find_damage(path, manifest, [PROMPTS]):
            return PromptHistory.read(path / PROMPTS)
    return PromptHistory()
