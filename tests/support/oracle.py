"""The documented maths in float64, on plain transformers, one row at a time. It imports nothing of ours."""

import math
import re
import statistics
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import transformers

DEFAULTS = {
    "objective": "clip",
    "reduction": "token_mean",
    "baseline_micro_batch": 2,
    "advantage": "group_mean",
    "advantage_scale": "group",
    "whiten_advantages": "none",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "dual_clip": None,
    "kl_coef": 0.0,
    "kl_estimator": "k3",
    "entropy_coef": 0.0,
    "router_aux_coef": 0.0,
    "updates_per_step": 1,
    "epochs": 1,
    "turn_weight": 0.0,
    "turn_discount": 1.0,
    "importance": "none",
    "importance_mode": "truncate",
    "importance_cap": 2.0,
}


def load(folder):
    transformers.logging.disable_progress_bar()
    options = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search("vision|audio|multi_modal", name))  # Gemma's towers take no part
    model.get_input_embeddings().padding_idx = None  # a sampled pad token trains its embedding, as any other does
    return model


def hub_tensors(model, gradients=False):
    tensors = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # under an adapter, or in a frozen tower
            continue
        tensor = (parameter.grad if gradients else parameter).detach().clone()
        if model.config.model_type in ("gpt_oss", "gemma4", "gemma4_text"):  # their experts are stacked on the hub too
            tensors[name] = tensor
        elif name.endswith("experts.gate_up_proj"):
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(("gate", "up"), matrix.chunk(2), strict=True):
                    tensors[name.replace("gate_up_proj", f"{expert}.{part}_proj.weight")] = rows
        elif name.endswith("experts.down_proj"):
            tensors |= {name.replace("down_proj", f"{e}.down_proj.weight"): matrix for e, matrix in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


def worst_error(actual, expected):
    """The largest relative error of any tensor, and its name."""
    assert actual.keys() == expected.keys()
    tiny = 1e-300  # an expert that no token chose has a gradient of exactly 0
    errors = {
        n: (actual[n].double() - e).norm().item() / (e.double().norm().item() + tiny) for n, e in expected.items()
    }
    return max((math.inf if math.isnan(error) else error, name) for name, error in errors.items())


def episodes_of(records):
    """A record for each episode, whose `rows` are its lines. Each formula below then takes it as one sequence."""
    episodes = {}
    for line, record in enumerate(records):
        key = (record["group"], record["episode"], record.get("role")) if "episode" in record else line
        shared = {name: record.get(name) for name in ("group", "role", "reward")}
        episodes.setdefault(key, shared | {"rows": []})["rows"] += [record]
    for episode in episodes.values():
        episode["logprobs"] = [value for row in episode["rows"] for value in row.get("logprobs") or ()] or None
    return list(episodes.values())


def mask_of(record):
    if "rows" in record:
        return torch.cat([mask_of(row) for row in record["rows"]])
    mask = record.get("loss_mask") or [1] * len(record["completion_ids"])
    return torch.tensor(mask, dtype=torch.bool) & (record["reward"] is not None)


def forward(model, record, temperature=1.0):
    """Log-probs, entropies, and the routers' probabilities and own choices, at the record's loss tokens."""
    if "rows" in record:
        outputs = zip(*(forward(model, row, temperature) for row in record["rows"]), strict=True)
        return tuple(None if parts[0] is None else torch.cat(parts) for parts in outputs)
    prompt, completion, mask = record["prompt_ids"], record["completion_ids"], mask_of(record)
    routers = []
    with ExitStack() as hooks:
        for layer, mlp in enumerate(expert_blocks(model)):
            given = torch.tensor(record["experts"])[:, layer] if "experts" in record else None
            if hasattr(mlp, "layer_scalar"):
                hooks.enter_context(mlp.router.register_forward_hook(partial(route_as_gemma, given, routers)))
            else:
                hooks.enter_context(mlp.experts.register_forward_pre_hook(partial(route, model, mlp, given, routers)))
        output = model(**record["inputs"]) if "inputs" in record else model(torch.tensor([prompt + completion]))
    rows = slice(len(prompt) - 1, -1)
    distribution = torch.distributions.Categorical(logits=output.logits[0, rows] / temperature)
    probabilities, chosen = (torch.stack(part, 1) for part in zip(*routers, strict=True)) if routers else (None, None)
    return (
        distribution.log_prob(torch.tensor(completion))[mask],
        distribution.entropy()[mask],
        *(None if part is None else part[rows][mask] for part in (probabilities, chosen)),
    )


def taught(teacher, episode):
    """The teacher's log-probs of the loss tokens. An id beyond its vocabulary is read as its last, and gets NaN."""
    last, parts = teacher.config.get_text_config().vocab_size - 1, []
    for row in episode["rows"]:
        known = row | {key: [min(token, last) for token in row[key]] for key in ("prompt_ids", "completion_ids")}
        is_beyond = (torch.tensor(row["completion_ids"]) > last)[mask_of(row)]
        parts.append(forward(teacher, known)[0].masked_fill(is_beyond, math.nan))
    return torch.cat(parts)


def expert_blocks(model):
    return [module for module in model.modules() if hasattr(module, "experts")]


def route(model, mlp, given, seen, experts, args):
    """Notes what the router did. With `given`, all tokens but the last then go to those experts instead."""
    hidden, chosen, _ = args
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    logits = hidden @ router.weight.T.to(hidden) + (0 if getattr(router, "bias", None) is None else router.bias)
    scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)
    seen.append((scores / scores.sum(1, keepdim=True), chosen))
    if given is None:
        return None
    gates = scores.gather(1, chosen := torch.cat([given, chosen[-1:]]))
    gates = gates / gates.sum(1, keepdim=True) if getattr(model.config, "norm_topk_prob", True) else gates
    return hidden, chosen, gates * getattr(model.config, "routed_scaling_factor", 1)


def route_as_gemma(given, seen, router, args, output):
    """As `route`. Gemma 4's router has another input than its experts."""
    scores, _, chosen = output
    seen.append((scores, chosen))
    if given is None:
        return None
    gates = scores.gather(1, chosen := torch.cat([given, chosen[-1:]]))
    return scores, gates / gates.sum(1, keepdim=True) * router.per_expert_scale[chosen], chosen


def peers_of(record, records):
    return [
        other
        for other in records
        if other["reward"] is not None and (other["group"], other.get("role")) == (record["group"], record.get("role"))
    ]


def turn_gains(episode, episodes, settings):
    """What each loss token gains from the rewards of single calls."""

    def returns(of):
        rewards = [reward or 0 for row in of["rows"] for _, _, reward in row.get("turns", ())]
        calls = range(len(rewards))
        return [math.fsum(settings["turn_discount"] ** (k - t) * rewards[k] for k in calls[t:]) for t in calls]

    own, others, gains = iter(enumerate(returns(episode))), list(map(returns, peers_of(episode, episodes))), []
    for row in episode["rows"]:
        of_row = torch.zeros(len(row["completion_ids"]), dtype=torch.float64)
        for (first, stop, _), (call, value) in zip(row.get("turns", ()), own, strict=False):
            if len(set(values := [each[call] for each in others if call < len(each)])) > 1:
                scale = 1 if settings["advantage_scale"] == "none" else statistics.stdev(values) + 1e-6
                of_row[first:stop] = (value - statistics.fmean(values)) / scale
        gains.append(of_row[mask_of(row)])
    return settings["turn_weight"] * torch.cat(gains)


def advantages_of(records, settings):
    scored = [record for record in records if record["reward"] is not None]
    result = []
    for record in records:
        peers = [other["reward"] for other in peers_of(record, records)]
        if record["reward"] is None or len(set(peers)) < 2:
            result.append(0.0)
            continue
        baseline = statistics.fmean(peers)
        if settings["advantage"] == "leave_one_out":
            baseline = (sum(peers) - record["reward"]) / (len(peers) - 1)
        spread = {"group": statistics.stdev(peers), "batch": statistics.stdev(other["reward"] for other in scored)}
        scale = settings["advantage_scale"]
        result.append((record["reward"] - baseline) / (1 if scale == "none" else spread[scale] + 1e-6))
    return result


def whitened(records, advantages):
    per_token = [a for record, a in zip(records, advantages, strict=True) for _ in range(int(mask_of(record).sum()))]
    mean, variance = statistics.fmean(per_token), statistics.pvariance(per_token)
    return [(advantage - mean) / math.sqrt(max(variance, 1e-8)) for advantage in advantages]


def weights_of(records, reduction, max_new_tokens, chunk=2):
    counts = [int(mask_of(record).sum()) for record in records]
    sequences = sum(count > 0 for count in counts)
    groups, chunks = {}, {}
    for index, (record, count) in enumerate(zip(records, counts, strict=True)):
        if count:
            groups[record["group"]] = groups.get(record["group"], 0) + count
            chunks[index // chunk] = chunks.get(index // chunk, 0) + count

    def denominator(index):
        return {
            "token_mean": sum(counts),
            "sequence_mean": sequences * counts[index],
            "constant": sequences * max_new_tokens,
            "prompt_mean": len(groups) * groups[records[index]["group"]],
            "micro_batch_mean": len(chunks) * chunks[index // chunk],
        }[reduction]

    return [1 / denominator(index) if count else 0.0 for index, count in enumerate(counts)]


def token_losses(logp, entropy, advantage, old, ref, sampler, settings):
    low, high = 1 - settings["clip_low"], 1 + settings["clip_high"]
    ratio = (logp - old).mean().exp().expand(len(logp)) if settings["objective"] == "gspo" else (logp - old).exp()
    if settings["objective"] == "sft":
        losses = -logp
    elif settings["objective"] == "cispo":
        losses = -ratio.detach().clamp(max=high) * advantage * logp
    elif ":" in settings["objective"]:  # tests/support/custom.py:bounded_sequence_ratio
        losses = -advantage * (logp - old).mean().tanh() * torch.ones_like(logp)
    else:
        losses = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
        if settings["dual_clip"]:
            losses = torch.where(
                torch.as_tensor(advantage < 0),
                losses.minimum(torch.as_tensor(-settings["dual_clip"] * advantage)),
                losses,
            )
    if settings["importance"] != "none":
        weight = (old - sampler).exp() if settings["importance"] == "token" else (old - sampler).sum().exp()
        cap = settings["importance_cap"]
        losses = losses * (
            weight.clamp(max=cap) if settings["importance_mode"] == "truncate" else weight * (weight <= cap)
        )
    gap = ref - logp
    k2 = gap**2 / 2
    k1 = k2 - (k2 + gap).detach()  # the value is −gap, and the gradient is that of k2
    kl = {"k1": k1, "k2": k2, "k3": gap.exp() - gap - 1}[settings["kl_estimator"]]
    return losses + settings["kl_coef"] * kl - settings["entropy_coef"] * entropy


def train_step(
    model, reference, records, algorithm, lr=0.0, max_new_tokens=40, temperature=1.0, optimizer=None, teacher=None
):
    """Each update's loss and gradients. Plain SGD moves the model, unless there is an optimizer to call.

    `teacher` is a model and its coefficient.
    """
    settings, records = DEFAULTS | algorithm, episodes_of(records)
    advantages = advantages_of(records, settings)
    if settings["whiten_advantages"] == "step":
        advantages = whitened(records, advantages)
    with torch.no_grad():
        olds = [forward(model, record, temperature)[0] for record in records]
        refs = [forward(reference, record, temperature)[0] for record in records] if reference else olds
        gains = [0.0] * len(records)
        if teacher:
            gains = [teacher[1] * (taught(teacher[0], r) - forward(model, r)[0]).nan_to_num() for r in records]
    groups = sorted({record["group"] for record in records})
    size = len(groups) // settings["updates_per_step"]
    results = []
    for start in list(range(0, len(groups), size)) * settings["epochs"]:
        chosen = [index for index, record in enumerate(records) if record["group"] in groups[start : start + size]]
        part, part_advantages = [records[index] for index in chosen], [advantages[index] for index in chosen]
        if settings["whiten_advantages"] == "update":
            part_advantages = whitened(part, part_advantages)
        weights = weights_of(part, settings["reduction"], max_new_tokens, settings["baseline_micro_batch"])
        outputs = [forward(model, record, temperature) for record in part]
        loss = 0
        for index, (logp, entropy, *_), advantage, weight in zip(
            chosen, outputs, part_advantages, weights, strict=True
        ):
            advantage = advantage + gains[index]
            if settings["turn_weight"]:
                advantage = advantage + turn_gains(records[index], records, settings)
            recorded = records[index].get("logprobs")
            sampler = recorded and torch.from_numpy(np.array(recorded, float))[mask_of(records[index])]  # null is NaN
            if weight:
                loss += (
                    weight * token_losses(logp, entropy, advantage, olds[index], refs[index], sampler, settings).sum()
                )
        if settings["router_aux_coef"]:
            routers, picks = (torch.cat([output[part] for output in outputs]) for part in (2, 3))
            choices = torch.nn.functional.one_hot(picks, routers.shape[2])
            shares = choices.sum(2).double().mean(0)
            mass = sum(weight * output[2].sum(0) for weight, output in zip(weights, outputs, strict=True))
            loss += settings["router_aux_coef"] * routers.shape[2] * (shares * mass).sum(1).mean()
        model.zero_grad()
        loss.backward()
        results.append((loss.item(), hub_tensors(model, gradients=True)))
        optimizer() if optimizer else torch.optim.SGD(model.parameters(), lr).step()
    return results
