"""Sections for the model, its layout and the update."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from megatron_grpo.config.sections.base import (
    MAX_NEW_TOKENS,
    MAX_RANKS,
    MAX_SAMPLES,
    MAX_STEP_SAMPLES,
    Location,
    Section,
)


class ModelConfig(Section):
    """The model to start from, which is also the KL reference unless `reference` names another."""

    path: Annotated[str, Location.PATH_OR_NAME] = Field(min_length=1)
    """A Hugging Face name or folder, with safetensors weights."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto: bfloat16 on GPU, float32 on CPU. bfloat16 keeps float32 master weights and gradients."""
    layers: Literal["local", "transformer_engine"] = "local"
    """local: Megatron's own. transformer_engine needs the `te` extra and a GPU; see docs/gpu.md."""
    float32_logits: bool = False
    """In bfloat16, keep the logits in float32, in the trainer and the engine. It narrows vLLM's `logprob_gap`."""
    quantize: Literal["none", "nf4", "stored"] = "none"
    """With LoRA, how the frozen base is held: nf4, or stored, as an FP8, MXFP4 or bitsandbytes folder has it."""
    rope_scaling: dict[str, Any] = Field(default_factory=dict)
    """YaRN for a longer context, as in config.json: `rope_type`, `factor` and `original_max_position_embeddings`."""
    vision: Literal["frozen", "trained"] = "frozen"
    """Whether the vision tower, with its projector, is trained. See docs/images.md."""


class ReferenceConfig(Section):
    """The model that the KL term pulls towards."""

    path: Annotated[str | None, Location.PATH_OR_NAME] = Field(None, min_length=1)
    """A Hugging Face name or folder with the policy's vocabulary. null: the policy before step 1."""


class ParallelConfig(Section):
    """The layout. None of it changes the update."""

    tensor: int = Field(1, ge=1, le=MAX_RANKS)
    """Tensor-parallel size (TP)."""
    pipeline: int = Field(1, ge=1, le=MAX_RANKS)
    """Pipeline stages (PP)."""
    virtual_pipeline: int = Field(1, ge=1, le=MAX_RANKS)
    """Interleaved chunks on each pipeline stage."""
    context: int = Field(1, ge=1, le=MAX_RANKS)
    """Context-parallel size (CP)."""
    expert: int = Field(1, ge=1, le=MAX_RANKS)
    """Expert-parallel size (EP). It must divide DP × CP × TP ÷ `expert_tensor`."""
    expert_tensor: int | None = Field(None, ge=1)
    """The experts' own TP size, which must divide `tensor`. null: the same. 1 keeps each expert whole."""
    data: int | None = Field(None, ge=1, le=MAX_RANKS)
    """Data-parallel size (DP). null: what the world size leaves under torchrun, otherwise the least that works."""
    sequence: bool = False
    """Split activations outside attention and the MLP over the TP ranks."""
    overlap_grad_reduce: bool = False
    """Reduce gradients during the last backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_reduce` and adamw."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.virtual_pipeline > 1 and self.pipeline == 1:
            raise ValueError("virtual_pipeline above 1 needs pipeline above 1")
        if self.overlap_param_gather and not self.overlap_grad_reduce:
            raise ValueError("overlap_param_gather needs overlap_grad_reduce: true")
        if self.tensor % self.expert_tensor_size != 0:
            raise ValueError(f"expert_tensor ({self.expert_tensor}) must divide tensor ({self.tensor})")
        return self

    @property
    def expert_tensor_size(self) -> int:
        return self.expert_tensor or self.tensor

    @property
    def replica_size(self) -> int:
        """Ranks in one DP replica."""
        return self.tensor * self.pipeline * self.context


class RolloutConfig(Section):
    """Where completions come from."""

    engine: Literal["torch", "vllm", "replay"] = "torch"
    """torch: embedded in the trainer. vllm: servers. replay: recorded rollouts."""
    prompts_per_step: int = Field(8, ge=1)
    """Groups in a step, or for SFT rows, over all ranks. Times `group_size`, at most 1,048,576."""
    group_size: int = Field(8, ge=1, le=MAX_SAMPLES)
    """Completions for each prompt; at least 2 without a teacher."""
    max_new_tokens: int = Field(256, ge=1, le=MAX_NEW_TOKENS)
    """The longest completion, EOS included. With an agent, the longest reply."""
    temperature: float = Field(1.0, gt=0)
    """For sampling, and for every log-prob and entropy in the loss. SFT uses 1."""
    replay_path: Annotated[Path | None, Location.PATH] = None
    """A rollouts file, or a folder of them, for `engine: replay`."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a completion, and stay in its text."""
    lag: int = Field(0, ge=0, le=1024)
    """The most steps by which a trained token's weights may be old. 1 generates the next step while this one trains;
    more needs `streaming`."""
    streaming: bool = False
    """Train on groups as they finish, and change the weights under running requests."""
    max_sequences: int | None = Field(None, ge=1)
    """The most completions that the embedded engine decodes at once. null: as many as fit, up to 1,024."""
    cache_gib: float | None = Field(None, gt=0, le=1e6)
    """The most memory for the embedded engine's cache. null: what is free on a GPU, and on a CPU a share of it."""
    bucket_mib: float | None = Field(None, gt=0)
    """Size of a bucket in the weight stream. A larger tensor travels alone. null: 1/64 of a GPU's memory, and on CPU
    128 for vLLM and 16 for the embedded engine."""
    max_refills: int = Field(0, ge=0, le=10_000)
    """DAPO's dynamic sampling: up to this many extra rounds of prompts replace groups whose rewards are all equal."""

    @model_validator(mode="before")
    @classmethod
    def _replay_path_implies_replay(cls, values: Any) -> Any:
        return {"engine": "replay", **values} if isinstance(values, dict) and values.get("replay_path") else values

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        if self.prompts_per_step * self.group_size > MAX_STEP_SAMPLES:
            raise ValueError(
                f"prompts_per_step ({self.prompts_per_step:,}) × group_size ({self.group_size:,}) is over the limit "
                f"of {MAX_STEP_SAMPLES:,} completions in a step"
            )
        return self

    @model_validator(mode="after")
    def _check_lag(self) -> Self:
        if self.lag > 1 and not self.streaming:
            raise ValueError(f"a lag of {self.lag} needs rollout.streaming=true; without it, lag is 0 or 1")
        return self

    @model_validator(mode="after")
    def _check_replay(self) -> Self:
        if self.engine == "replay" and self.replay_path is None:
            raise ValueError("engine: replay needs replay_path")
        if self.engine != "replay" and self.replay_path is not None:
            raise ValueError(f"replay_path is set but engine is {self.engine}; set rollout.engine=replay")
        return self


Reduction = Literal["token_mean", "sequence_mean", "constant", "prompt_mean", "micro_batch_mean"]


class AlgorithmConfig(Section):
    """The loss. docs/algorithm.md has the formulas."""

    objective: Annotated[str, Location.FUNCTION] = "clip"
    """clip, gspo, cispo, sft, or your own as file.py:name or module:name."""
    reduction: Reduction = "token_mean"
    """The weight of each loss token."""
    baseline_micro_batch: int = Field(2, ge=1)
    """Sequences in a chunk, for `reduction: micro_batch_mean` only."""
    advantage: Annotated[str, Location.FUNCTION] = "group_mean"
    """The baseline: group_mean, leave_one_out, or your own advantages as file.py:name or module:name."""
    advantage_scale: Literal["group", "batch", "none"] = "group"
    """Divide by the standard deviation of the group's rewards, of the step's, or by nothing."""
    whiten_advantages: Literal["none", "step", "update"] = "none"
    """Then normalise over the loss tokens of the step or of the update."""
    turn_weight: float = Field(0.0, ge=0)
    """Each call of an agent gains this times its standardised return, which sums the rewards of single calls."""
    turn_discount: float = Field(1.0, ge=0, le=1)
    """In that return, the factor for each later call."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below at 1 − clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio is clipped above at 1 + clip_high."""
    dual_clip: float | None = Field(None, gt=1)
    """Caps the ratio of tokens with a negative advantage, for clip and gspo."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the KL term. Above 0, each rank also holds its slice of the reference, unless LoRA is on."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d = ref − logp: k1 is −d with the gradient of k2, k2 is d²/2, k3 is exp(d) − d − 1."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    router_aux_coef: float = Field(0.0, ge=0)
    """Weight of the load-balancing loss, for models with experts. It costs one more forward pass for each update."""
    router_replay: Literal["none", "trainer", "sampler"] = "none"
    """With experts, whose choice of them a step's updates keep: the trainer's before the first, or the sampler's."""
    updates_per_step: int = Field(1, ge=1)
    """Equal parts that a step's groups are cut into, each with its own optimizer step."""
    epochs: int = Field(1, ge=1, le=10_000)
    """Passes over those parts, as in PPO. `train.epochs` counts passes over the data."""
    importance: Literal["auto", "none", "token", "sequence"] = "auto"
    """Correct for an engine that differs from the trainer. auto: token when `rollout.lag` is above 0."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """A weight above `importance_cap` is cut to the cap, or set to 0."""
    importance_cap: float = Field(2.0, ge=1)
    """The largest importance weight."""
    mask_truncated: bool = False
    """Episodes that are cut off, or run out of turns or context, have no loss tokens. Their rewards still count in the
    baseline."""
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's soft penalty grows linearly over this many tokens before `max_new_tokens`, times `max_turns` with an
    agent."""
    overlong_penalty: float = Field(1.0, ge=0)
    """That penalty at the limit."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = {"objective": ("clip", "gspo", "cispo", "sft"), "advantage": ("group_mean", "leave_one_out")}
        for key, known in names.items():
            value = getattr(self, key)
            if value not in known and ":" not in value:
                raise ValueError(f"{key} {value!r} is not one of {', '.join(known)}, file.py:name or module:name")
        if self.dual_clip is not None and self.objective not in ("clip", "gspo"):
            raise ValueError("dual_clip applies only to the objectives clip and gspo")
        return self


KernelName = Literal["auto", "torch", "cpp", "triton", "transformer_engine"]
USUAL_BUDGET = 4096  # tokens of a micro-batch


# None only until the data is loaded, where `sized_by_epochs` fills it in.
if TYPE_CHECKING:
    _Steps = int
else:
    _Steps = int | None


class TrainConfig(Section):
    """The length of the run, and settings for memory and speed."""

    epochs: float | None = Field(None, gt=0, le=1e9)
    """In place of `steps`: passes over the training prompts, rounded up to a whole step."""
    steps: _Steps = Field(100, ge=1)
    """Steps to train. null: as many as `epochs` comes to."""
    micro_batch_tokens: int | Literal["auto"] = "auto"
    """Token budget of a micro-batch, over all CP ranks. auto: on a GPU the most that fits, up to 32,768, and on a CPU
    4,096. A longer row trains alone, and rows that share a prompt may fill 1.5 times its length."""
    share_prompts: bool = True
    """Compute each distinct prefix once: across turns, episodes, groups and micro-batches. See docs/prefixes.md."""
    recompute: Literal["none", "selective", "full", "offload"] = "none"
    """Recompute in the backward pass: selective covers the MLP or the experts, full the whole layer. offload is full,
    with each layer's input kept in the host's memory."""
    tile_tokens: int | None = Field(None, ge=1)
    """A longer micro-batch runs its MLPs and experts in tiles of at most this many tokens, unless `recompute` is none.
    null: 16,384 on a GPU, and 1,024 on a CPU."""
    kernels: KernelName = "auto"
    """For the head, the layers and the embedded engine. auto: triton on GPU, cpp on CPU, and torch where those are
    missing."""
    max_nonfinite_updates: int = Field(3, ge=1)
    """An update with a non-finite gradient is skipped. This many in a row stop the run."""
    timeout: float | None = Field(7200, gt=0)
    """Seconds without progress (a micro-batch, a token, a tensor) on any rank before the job ends as hung."""
    time_budget: float | None = Field(None, gt=0)
    """Seconds from launch. The run saves and stops when one more step would not fit."""
    stop_grace: float = Field(10.0, ge=0)
    """Seconds that a run which is asked to stop waits for unfinished groups. It then saves without them."""

    @property
    def token_budget(self) -> int:
        """`fit_budget` replaces `auto` where there is a GPU to fill."""
        return USUAL_BUDGET if self.micro_batch_tokens == "auto" else self.micro_batch_tokens

    @property
    def recomputes_layers(self) -> bool:
        """Layers then keep so little of a token that a held prefix would outweigh it, and so waits on the host."""
        return self.recompute in ("full", "offload")

    def tile_size(self, on_gpu: bool) -> int:
        return self.tile_tokens or (16_384 if on_gpu else 1024)

    @model_validator(mode="before")
    @classmethod
    def _epochs_replace_steps(cls, values: Any) -> Any:
        return {"steps": None, **values} if isinstance(values, dict) and values.get("epochs") else values

    @field_validator("micro_batch_tokens", mode="wrap")
    @classmethod
    def _check_budget(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Give one message, in place of one for each type that the value may have."""
        with suppress(ValidationError):
            if (budget := validate(value)) == "auto" or budget >= 1:
                return budget
        raise ValueError(f"should be auto, or a whole number from 1 up, not {value!r}")

    @field_validator("steps")
    @classmethod
    def _check_length(cls, steps: int | None, info: ValidationInfo) -> int | None:
        if steps is None and info.data.get("epochs", "invalid") is None:
            raise ValueError("needs a value, unless train.epochs is set")
        return steps


def capacity(micro_batch_tokens: int, shared_prompt: int) -> int:
    """The tokens that a micro-batch may hold, whose rows share a prompt so long."""
    return max(micro_batch_tokens, shared_prompt * 3 // 2)


class OptimizerConfig(Section):
    """The optimizer and its learning rate."""

    name: Literal["adamw", "sgd"] = "adamw"
    """adamw shards its state over DP × CP. sgd has no momentum."""
    lr: float = Field(1e-6, ge=0)
    """The peak learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: float = Field(1e-8, gt=0)
    """Adam's epsilon."""
    weight_decay: float = Field(0.0, ge=0)
    """Norm weights and biases do not decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """null: no clipping."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The decay from the end of the warm-up to `train.steps`."""
    warmup_steps: int = Field(0, ge=0)
    """Steps of linear warm-up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The decay ends at this share of `lr`."""
    offload: bool = False
    """Keep adamw's master weights and moments in the host's memory. Each update passes them through the GPU."""

    @model_validator(mode="after")
    def _check_offload(self) -> Self:
        if self.offload and self.name != "adamw":
            raise ValueError("offload needs name: adamw")
        return self
