"""What `verify` trains: a shrunken random model, and rollouts chosen to be awkward."""

import random
from pathlib import Path

import numpy as np
import torch
import transformers

from megatron_grpo.config.training import ParallelConfig
from megatron_grpo.models import ModelSource, open_model
from megatron_grpo.records import Episode, Group, Row, Score
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import write_description, write_safetensors

MAX_NEW_TOKENS = 48
MAX_TOKENS = 96
MICRO_BATCH_TOKENS = 40  # some groups split, and some rows exceed it


def write_shrunken_model(source: ModelSource, parallel: ParallelConfig, dtype: torch.dtype, folder: Path) -> None:
    """It keeps what layouts trip over: heads, biases, tying, rope, and layers that the stages do not divide."""
    model, stages = source.architecture, parallel.pipeline * parallel.virtual_pipeline
    config = transformers.AutoConfig.from_pretrained(source.folder)
    config.num_hidden_layers = min(model.layers, max(2, stages + model.layers % stages))
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    config.head_dim = model.head_dim
    config.hidden_size = model.heads * -(-64 // model.heads)
    config.intermediate_size = 32 * parallel.tensor
    config.vocab_size = 1009  # a prime, so every TP size pads it
    config.pad_token_id, config.bos_token_id, config.eos_token_id = None, 1, 2
    if model.experts:
        config.num_experts = parallel.expert * -(-4 // parallel.expert)
        config.moe_intermediate_size = 16 * parallel.tensor
        config.num_experts_per_tok = 2
    if config.model_type == "granitemoehybrid":
        config.hidden_size = model.heads * model.head_dim  # vLLM does not read this family's head_dim
        config.shared_intermediate_size = config.intermediate_size
        config.mamba_n_heads, config.mamba_d_head = 1, "auto"  # unused, but they must fit the hidden size
    write_description(source.folder, folder, dtype)
    (folder / "generation_config.json").unlink(missing_ok=True)  # its token ids are of the real vocabulary
    config.dtype = dtype
    config.to_json_file(folder / "config.json")
    generator = torch.Generator().manual_seed(0)  # each rank writes its own copy, and they must agree
    weights = Bucket.empty(open_model(str(folder), weights=False).architecture.shapes(), dtype, torch.device("cpu"))
    for name, tensor in weights.tensors().items():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(noise * 0.2 + ("norm" in name) if tensor.ndim == 1 else noise * tensor.shape[1] ** -0.5)
    write_safetensors([weights], folder)


def awkward_groups(vocab_size: int, data_parallel: int) -> list[Group]:
    """Skewed lengths, one-token prompts and completions, masks with holes, unscored episodes and equal rewards; and
    episodes of several rows, with prefixes shared across turns, episodes and groups."""
    draw = random.Random(0)

    def ids(count: int) -> list[int]:
        return [draw.randrange(vocab_size) for _ in range(count - 1)] + [vocab_size - 1]

    def row(prompt: list[int], completion: list[int], kept: float = 1.0) -> Row:
        mask = np.array([draw.random() < kept for _ in completion])
        return Row(np.array(prompt, np.int32), np.array(completion, np.int32), mask)

    def single(prompt: list[int], length: int, reward: float | None, kept: float = 1.0) -> Episode:
        return Episode((row(prompt, ids(length), 0.0 if reward is None else kept),), Score(reward))

    def dialogue(prompt: list[int], replies: list[list[int]], reward: float, forgets: bool = False) -> Episode:
        rows, context = [], prompt
        for reply in replies:
            rows.append(row(context, reply))
            context = (prompt if forgets else context + reply) + ids(2)
        return Episode(tuple(rows), Score(reward))

    short, long, plain, system, opening = ids(1), ids(31), ids(7), ids(6), ids(4)
    first, second = system + ids(3), system + ids(5)
    groups = [
        (single(short, 1, 1.0), single(short, MAX_NEW_TOKENS, 0.0), single(short, 2, 0.5)),
        (single(long, 3, 1.0), single(long, 20, 0.0, 0.5), single(long, 9, 0.2, 0.0), single(long, 5, None)),
        (single(plain, 4, 0.7), single(plain, 11, 0.7)),
        (
            dialogue(first, [opening, ids(3), ids(5)], 1.0),
            dialogue(first, [opening, ids(6)], 0.1),  # the same sampled tokens count for both
            dialogue(first, [opening[:2] + ids(3)], 0.4),
        ),
        (dialogue(second, [ids(14), ids(16), ids(12)], 0.9, forgets=True), single(second, 2, 0.3)),
    ]
    for _ in range(min(data_parallel + 1, 64)):
        prompt = system[: draw.randint(0, 6)] + ids(draw.randint(2, 14))
        lengths = [min(MAX_NEW_TOKENS, 1 + int(draw.expovariate(0.1))) for _ in range(4)]
        groups.append(tuple(single(prompt, length, draw.random()) for length in lengths))
    return groups
