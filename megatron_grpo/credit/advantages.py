"""From rewards to advantages, in float64."""

from collections.abc import Sequence

import torch

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.importing import load_function

_STD_EPSILON = 1e-6
_MIN_VARIANCE = 1e-8


def compute_advantages(rewards: Sequence[Sequence[float | None]], config: AlgorithmConfig) -> torch.Tensor:
    """One for each episode of a step, in group order. A None reward takes no part, and gets 0."""
    scored = [torch.tensor([r for r in group if r is not None], dtype=torch.float64) for group in rewards]
    if config.advantage in ("group_mean", "leave_one_out"):
        step_std = torch.cat(scored).std() if sum(map(len, scored)) > 1 else None
        values = [_standardize(group, step_std, config) for group in scored]
    else:
        values = _call_custom(config.advantage, scored)
    has_reward = torch.tensor([r is not None for group in rewards for r in group])
    return torch.zeros(len(has_reward), dtype=torch.float64).masked_scatter_(has_reward, torch.cat(values))


def whiten(advantages: torch.Tensor, loss_tokens: torch.Tensor) -> torch.Tensor:
    """Zero mean and unit variance over loss tokens, where episode i has `loss_tokens[i]` of them."""
    counted = advantages[loss_tokens > 0]
    if len(counted) == 0 or counted.min() == counted.max():
        return torch.zeros_like(advantages)
    shares = loss_tokens.double() / loss_tokens.sum()
    centred = advantages - (shares * advantages).sum()
    return centred / (shares * centred.square()).sum().clamp(min=_MIN_VARIANCE).sqrt()


def has_signal(rewards: Sequence[float | None]) -> bool:
    """Whether a group's rewards differ at all."""
    return len(set(rewards) - {None}) > 1


def _standardize(rewards: torch.Tensor, step_std: torch.Tensor | None, config: AlgorithmConfig) -> torch.Tensor:
    # The mean of equal numbers may round to another number, and the division would magnify that.
    if step_std is None or not has_signal(rewards.tolist()):
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if config.advantage == "leave_one_out":
        centred *= len(rewards) / (len(rewards) - 1)
    if config.advantage_scale == "none":
        return centred
    return centred / ((rewards.std() if config.advantage_scale == "group" else step_std) + _STD_EPSILON)


def _call_custom(import_path: str, rewards: list[torch.Tensor]) -> list[torch.Tensor]:
    result = load_function(import_path)(rewards=[group.clone() for group in rewards])
    try:
        values = [torch.as_tensor(group, dtype=torch.float64) for group in result]
    except (TypeError, ValueError) as error:
        raise InputError(f"{import_path} must return a tensor of advantages for each group: {error}") from error
    if [group.shape for group in values] != [group.shape for group in rewards]:
        raise InputError(f"{import_path} must return one advantage for each reward, grouped as the rewards are")
    if not torch.cat(values).isfinite().all():
        raise InputError(f"{import_path} returned an advantage that is not finite")
    return values
