"""Sections for what a run measures, shows and saves."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from megatron_grpo.config.sections.base import MAX_SAMPLES, Section


class EvalConfig(Section):
    """Evaluation on `data.eval`, before and after training."""

    every: int | None = Field(None, ge=1)
    """Also evaluate after every this many steps."""
    samples: int = Field(1, ge=1, le=MAX_SAMPLES)
    """Completions for each prompt."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy. `samples`, `top_p` and `top_k` need it above 0."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Training always samples from the whole distribution."""
    top_k: int | None = Field(None, ge=1)
    """Sample from this many tokens at most."""
    pass_reward: float = 1.0
    """For pass@k, a sample passes when its reward is at least this."""
    pass_on: str | None = Field(None, min_length=1)
    """The name of the reward function whose value, before its weight, decides a pass. null: the weighted sum, which is
    called accuracy only with a single function of weight 1."""
    max_new_tokens: int | None = Field(None, ge=1)
    """null: as `rollout.max_new_tokens`."""

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        for key, is_set in (("samples", self.samples > 1), ("top_p", self.top_p < 1), ("top_k", (self.top_k or 1) > 1)):
            if is_set and self.temperature == 0:
                raise ValueError(f"{key} needs eval.temperature above 0; at 0, every sample is the greedy one")
        return self


class LoggingConfig(Section):
    """What is shown, and what is written beside `metrics.jsonl`."""

    rollout_groups: int | None = Field(None, ge=0)
    """How many of each step's groups go to `rollouts/`. null: all, which replay needs. 0: no files."""
    eval_groups: int | None = Field(None, ge=0)
    """How many prompts of each evaluation set have their completions saved. null: all. 0: no files."""
    sample_every: int | None = Field(10, ge=1)
    """Steps between the samples that the console shows. null shows none."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Each rank writes a torch profiler trace of these steps under `profiles/`, as in `[3, 4]`."""
    tensorboard: bool = False
    """Write event files under `tensorboard/` in `output_dir`."""
    wandb_project: str | None = Field(None, min_length=1)
    """Send metrics and the config to this Weights & Biases project. null sends nothing."""


class CheckpointConfig(Section):
    """Resumable state under `checkpoints/`, and models under `exports/`."""

    every: int | None = Field(50, ge=1)
    """Steps between saves. null saves none, not even at the end or on a stop."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""
    background: bool = True
    """Write while training goes on, from a copy in host memory: 12 bytes for each parameter with adamw."""
    best: str | None = Field(None, min_length=1)
    """Also keep the checkpoint whose evaluation is best by this metric, such as `eval/held_out/pass@1`."""
    best_mode: Literal["max", "min"] | None = None
    """Whether the highest or the lowest value of `best` is the best. null: as the metric says; the highest for one
    that a reward logs."""
    export_every: int | None = Field(None, ge=1)
    """Steps between Hugging Face folders under `exports/`, which are all kept. With LoRA, they are PEFT adapters."""
    merged_model: bool | None = None
    """With LoRA, whether a run ends by writing `model/`, with the adapter merged in, as well as `adapter/`. null: it
    does, unless `model.quantize` is set, as `model/` takes the unquantized size."""

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if self.best and self.every is None:
            raise ValueError("best needs checkpoints, and `every: null` saves none; a large number saves few others")
        return self
