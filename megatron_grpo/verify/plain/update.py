"""The update as plain transformers computes it: one device, one whole row at a time.

It shares no code with the trainer's packing, reducer, kernels or Megatron.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

import torch

from megatron_grpo.batching.tree import RowId
from megatron_grpo.config import Config
from megatron_grpo.records import Group
from megatron_grpo.usercode.importing import load_function
from megatron_grpo.verify.findings import relative_error
from megatron_grpo.verify.plain.credit import token_advantages
from megatron_grpo.verify.plain.model import PlainModel, Trace
from megatron_grpo.verify.subject import trained_rows

# Policy and KL reference start equal, where the KL term has no gradient. So both sides shift the reference.
REFERENCE_SHIFT = 0.3


class PlainUpdate:
    """`routing` is the trainer's, for each (episode, row) that has loss tokens. It is empty without experts.

    `teacher_logprobs` has the teacher's log-probs of the same rows' loss tokens, if there is a teacher.
    """

    def __init__(
        self,
        model: PlainModel,
        groups: Sequence[Group],
        config: Config,
        routing: Mapping[RowId, torch.Tensor],
        teacher_logprobs: Mapping[RowId, torch.Tensor],
    ) -> None:
        self._model, self._teacher_logprobs = model, teacher_logprobs
        self._traces: dict[RowId, Trace] = {}
        self._predictors: dict[RowId, torch.Tensor] = {}  # the places that predict a row's loss tokens
        for name, row in trained_rows(groups).items():
            self._traces[name] = Trace(
                torch.tensor([*row.prompt_ids, *row.completion_ids]).long(), routing.get(name), row.images
            )
            self._predictors[name] = torch.from_numpy(row.loss_mask).nonzero()[:, 0] + len(row.prompt_ids) - 1
        model.forward(list(self._traces.values()))
        self.loss = self._differentiate_loss(groups, config)
        self._end_gradients = model.backward(list(self._traces.values()))
        self._layer_gradients: dict[str, torch.Tensor] = {}
        self._typical_norms: dict[str, float] = {}
        self._squares: dict[str, float] = {}

    def gradient_error(self, name: str, actual: torch.Tensor) -> float:
        """An expert that few tokens chose is measured against its layer's typical one: its rounding is no fault."""
        if name not in self._end_gradients and name not in self._layer_gradients:
            self._compute_layer(int(name.partition("layers.")[2].partition(".")[0]))
        expected = self._end_gradients[name] if name in self._end_gradients else self._layer_gradients[name]
        self._squares[name] = expected.norm().item() ** 2
        if name.endswith("k_proj.bias") and name in self._end_gradients:  # in a tower without rope, softmax cancels it
            return relative_error(actual, expected, self._end_gradients[name.replace("k_proj", "q_proj")].norm().item())
        return relative_error(actual, expected, self._typical_norms.get(_kind(name), 0.0))

    @property
    def gradient_norm(self) -> float:
        """The norm over the tensors that `gradient_error` has seen."""
        return sum(self._squares.values()) ** 0.5

    def routing_error(self) -> float:
        return routing_error(list(self._traces.values()))

    def _compute_layer(self, index: int) -> None:
        self._layer_gradients.clear()
        self._layer_gradients = self._model.layer_gradients(index, list(self._traces.values()))
        norms: dict[str, list[torch.Tensor]] = {}
        for name, gradient in self._layer_gradients.items():
            norms.setdefault(_kind(name), []).append(gradient.norm())
        self._typical_norms = {kind: torch.stack(values).mean().item() for kind, values in norms.items()}

    def _differentiate_loss(self, groups: Sequence[Group], config: Config) -> float:
        """Leaves its gradient in the head and in the traces, and returns the loss."""
        algorithm = config.algorithm
        advantages = token_advantages(groups, algorithm)
        counts = [[sum(row.loss_tokens for row in episode.rows) for episode in group] for group in groups]
        weights = _token_weights(counts, config)
        slopes = self._router_slopes() if algorithm.router_aux_coef else None
        total, temperature = 0.0, 1.0 if algorithm.objective == "sft" else config.rollout.temperature
        for index, members in groupby(self._traces, lambda name: name.episode):
            names = list(members)
            rows = [(self._traces[name], self._predictors[name]) for name in names]
            states = torch.cat([trace.states[-1].requires_grad_()[places] for trace, places in rows])
            targets = torch.cat([trace.ids[places + 1] for trace, places in rows])
            logprobs, entropy = _predict(self._model, states, targets, temperature)
            advantage = advantages[index].to(logprobs)
            if self._teacher_logprobs:
                teacher = torch.cat([self._teacher_logprobs[name] for name in names]).to(logprobs)
                with torch.no_grad():
                    student, _ = _predict(self._model, states, targets, 1.0)
                advantage += config.teacher.coef * torch.where(teacher.isnan(), 0.0, teacher - student)
            losses = _policy_term(logprobs, advantage, algorithm.objective)
            gap = logprobs.detach() + REFERENCE_SHIFT - logprobs
            k2 = gap**2 / 2
            kl = {"k1": k2 - (k2 + gap).detach(), "k2": k2, "k3": gap.exp() - gap - 1}[algorithm.kl_estimator]
            loss = (losses + algorithm.kl_coef * kl - algorithm.entropy_coef * entropy).sum().cpu()
            routers = []
            if slopes is not None:
                routers = [_probabilities(trace).requires_grad_() for trace, _ in rows]
                chosen = torch.cat([router[:, places] for router, (_, places) in zip(routers, rows, strict=True)], 1)
                loss = loss + algorithm.router_aux_coef * (chosen * slopes[:, None]).sum()
            (weights[index] * loss).backward()
            for number, (trace, _) in enumerate(rows):
                assert trace.states[-1].grad is not None
                trace.state_gradients[len(trace.states) - 1] = trace.states[-1].grad
                trace.router_gradients = routers[number].grad if routers else None
            total += weights[index] * loss.item()
        return total

    def _router_slopes(self) -> torch.Tensor:
        """The balancing loss's slope in each router probability, as [layers, experts]."""
        loads = []
        for index, trace in self._traces.items():
            assert trace.routing is not None
            load = torch.zeros_like(_probabilities(trace).transpose(0, 1)).scatter_(2, trace.routing, 1.0)
            loads.append(load[self._predictors[index]])
        layers, experts = loads[0].shape[1:]
        return torch.cat(loads).mean(0) * experts / layers


@torch.no_grad()
def completion_logprobs(
    model: PlainModel, traces: Sequence[Trace], prompt_lengths: Sequence[int], temperature: float
) -> torch.Tensor:
    """The log-probs of the tokens after each prompt, end to end."""
    model.forward(traces)
    states = torch.cat([trace.states[-1][start - 1 : -1] for trace, start in zip(traces, prompt_lengths, strict=True)])
    targets = torch.cat([trace.ids[start:] for trace, start in zip(traces, prompt_lengths, strict=True)])
    chunks = zip(states.split(256), targets.split(256), strict=True)
    return torch.cat([_predict(model, *chunk, temperature)[0].cpu() for chunk in chunks])


def _predict(
    model: PlainModel, states: torch.Tensor, targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-prob, and the entropy."""
    logprobs = (model.logits(states) / temperature).log_softmax(1)
    return logprobs.gather(1, targets[:, None].to(logprobs.device))[:, 0], -(logprobs.exp() * logprobs).sum(1)


def routing_error(traces: Sequence[Trace]) -> float:
    """How far the given experts' probability is from that of transformers' choice, in the worst layer."""
    shares = []
    for trace in traces:
        assert trace.routing is not None
        probabilities = _probabilities(trace).transpose(0, 1)
        preferred = torch.stack([routed.preferred for routed in trace.routers], 1)[: len(trace.routing)]
        given, best = (probabilities.gather(2, chosen.long()).sum(2) for chosen in (trace.routing, preferred))
        shares.append((1 - given / best).abs())
    return torch.cat(shares).mean(0).max().item()


def _probabilities(trace: Trace) -> torch.Tensor:
    """The routers' probabilities, as [layers with experts, tokens, experts]."""
    return torch.stack([routed.probabilities for routed in trace.routers])


def _kind(name: str) -> str:
    return re.sub(r"\.experts\.\d+", ".experts", name)


def _policy_term(logprobs: torch.Tensor, advantage: torch.Tensor, objective: str) -> torch.Tensor:
    """In a step's first update the ratio is 1, so nothing is clipped."""
    old = logprobs.detach()
    if objective == "clip":
        return -advantage * (logprobs - old).exp()
    if objective == "gspo":
        return -advantage * (logprobs - old).mean().exp().expand(len(old))
    if objective in ("cispo", "sft"):
        return -advantage * logprobs
    return load_function(objective)(logprobs=logprobs, old_logprobs=old, advantages=advantage)


def _token_weights(loss_tokens: Sequence[Sequence[int]], config: Config) -> list[float]:
    """The weight of a token of each episode. `loss_tokens` has the episodes' counts, group by group."""
    reduction = config.algorithm.reduction
    members = [(g, count) for g, group in enumerate(loss_tokens) for count in group]
    units = [
        {"token_mean": 0, "prompt_mean": g, "micro_batch_mean": i // config.algorithm.baseline_micro_batch}.get(
            reduction, i
        )
        for i, (g, _) in enumerate(members)
    ]
    tokens = Counter(unit for unit, (_, count) in zip(units, members, strict=True) for _ in range(count))
    sizes = [config.episode_tokens if reduction == "constant" else tokens[unit] for unit in units]
    return [1 / (len(tokens) * size) if size else 0.0 for size in sizes]
