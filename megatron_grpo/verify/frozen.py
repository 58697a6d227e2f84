"""Compare a teacher's log-probs, and those of a KL reference that is another model, with transformers' own."""

from collections.abc import Sequence

import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.batching.tree import RowId
from megatron_grpo.learner.update_batch import UpdateBatch
from megatron_grpo.records import TEACHER_LOGPROBS, Group
from megatron_grpo.verify.findings import Finding
from megatron_grpo.verify.plain.model import PlainModel, Trace
from megatron_grpo.verify.plain.update import completion_logprobs, routing_error
from megatron_grpo.verify.routing import record_routing
from megatron_grpo.verify.subject import trained_rows


def check_teacher(
    network: Network | None,
    plain: PlainModel | None,
    groups: Sequence[Group],
    update_batch: UpdateBatch,
    limit: float,
) -> tuple[dict[RowId, torch.Tensor], list[Finding]]:
    """On the first rank, the log-probs that the plain update is to take, and how far the trainer's are from them."""
    if not network:
        rows = trained_rows(groups).items()
        served = {name: row.at_loss_tokens(TEACHER_LOGPROBS) for name, row in rows if TEACHER_LOGPROBS in row.values}
        return {name: torch.from_numpy(values) for name, values in served.items()}, []
    taken = [tokens.values.get(TEACHER_LOGPROBS) for tokens in update_batch.tokens]
    return _check("teacher", network, taken, plain, 1.0, groups, update_batch, limit)


def check_kl_reference(
    network: Network,
    plain: PlainModel | None,
    temperature: float,
    groups: Sequence[Group],
    update_batch: UpdateBatch,
    limit: float,
) -> list[Finding]:
    taken = [tokens.ref for tokens in update_batch.tokens]
    return _check("KL reference", network, taken, plain, temperature, groups, update_batch, limit)[1]


def _check(
    role: str,
    network: Network,
    taken: list[torch.Tensor | None],  # for each micro-batch
    plain: PlainModel | None,
    temperature: float,
    groups: Sequence[Group],
    update_batch: UpdateBatch,
    limit: float,
) -> tuple[dict[RowId, torch.Tensor], list[Finding]]:
    routing = record_routing(network, update_batch.batches) if network.model.experts else {}
    local_batches = [
        (list(batch.paths), each.cpu())
        for batch, each in zip(update_batch.batches, taken, strict=True)
        if each is not None
    ]
    batches = [each for share in network.ranks.gather(local_batches) for each in share if each[0]]
    if not plain:
        return {}, []
    expected, traces = _computed(plain, network.model.vocab_size, temperature, groups, routing)
    # Where only one side has NaN, 1 is far from the other's log-prob.
    gaps = [
        torch.cat([expected[row] for row in rows]).nan_to_num(1.0) - actual.nan_to_num(1.0) for rows, actual in batches
    ]
    findings = [Finding(f"{role} log-probs", torch.cat(gaps).abs().mean().item(), limit)]
    if routing:
        findings.append(Finding(f"{role} routing", routing_error(traces), limit / 4))
    return expected, findings


def _computed(
    plain: PlainModel,
    vocab_size: int,
    temperature: float,
    groups: Sequence[Group],
    routing: dict[RowId, torch.Tensor],
) -> tuple[dict[RowId, torch.Tensor], list[Trace]]:
    """`routing` is what the trainer's copy chose, if it has experts."""
    rows = trained_rows(groups)
    ids = {name: torch.tensor([*row.prompt_ids, *row.completion_ids]).long() for name, row in rows.items()}
    traces = [Trace(ids[name].clamp(max=vocab_size - 1), routing.get(name), rows[name].images) for name in rows]
    logprobs = completion_logprobs(plain, traces, [len(row.prompt_ids) for row in rows.values()], temperature)
    shares = zip(rows.items(), logprobs.split([len(row.completion_ids) for row in rows.values()]), strict=True)
    return {
        name: share.masked_fill(ids[name][len(row.prompt_ids) :] >= vocab_size, torch.nan)[row.loss_mask]
        for (name, row), share in shares
    }, traces
