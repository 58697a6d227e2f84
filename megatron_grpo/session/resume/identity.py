"""What must stay the same for a run to go on."""

from collections.abc import Mapping
from pathlib import Path

from megatron_grpo.checkpoint.manifest import PROMPTS, Manifest
from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import advice_on_changed_prompts, warn_of_unrecorded_prompts
from megatron_grpo.session.resume.stages import begins_stage, stage_of

_SUBJECTS = {
    "weights": "the weights at model.path",
    "lora": "the lora section (whether it is on, its rank, alpha or targets, or the adapter at its path)",
    "lora tokenizer": "the tokenizer or chat template at lora.path",
    "data": "the training prompts (data.train or data.mixture, or a setting that builds, holds out or drops its rows)",
    "replay": "the replayed rollouts that it has trained on",
}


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


def require_same(
    before: Mapping[str, str], now: Mapping[str, str], output_dir: Path, sources: Mapping[str, str]
) -> None:
    """Refuse to go on with another identity. `sources` were recorded with `before`."""
    before, now = {"lora": "", **before}, {"lora": "", **now}
    stage, stage_now = stage_of(before), stage_of(now)
    before.pop("stage", None)
    if "data" in now and stage_now < stage:
        raise InputError(f"cannot continue the run in {output_dir}: it is at data.stage {stage}, not {stage_now}")
    if stage_now > stage:
        before.pop("data", None)
    before.pop("stage_began", None)
    if changed := [key for key in before if now.get(key, before[key]) != before[key]]:
        subjects = " and ".join(_SUBJECTS.get(key, f"{key} at model.path") for key in changed)
        advice = "Put that back, or choose another output_dir"
        if changed == ["data"]:
            advice += f". To go on with the new prompts, set data.stage={stage + 1}"
            advice += advice_on_changed_prompts(sources, output_dir)
        raise InputError(f"cannot continue the run in {output_dir}: {subjects} changed since it began. {advice}")
