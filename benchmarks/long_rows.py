"""Long rows: what the memory plan fits on one GPU, and what offloading and tiles cost."""

import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.large_models import ONE_GPU_RECIPES, write_config_json
from benchmarks.random_models import one_rank, random_source, replaying, shaped_like, sized, take_turns, usual_dtype
from benchmarks.training import Job
from megatron_grpo.check.episodes import plan_episodes
from megatron_grpo.check.memory_plan import GIB, Hardware, MemoryPlan
from megatron_grpo.check.overrides import with_changes
from megatron_grpo.config import load_config
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.parallel.ranks import Ranks


def fits(rounds: int) -> Iterator[dict[str, Any]]:
    """The plan of each recipe for one GPU, with its longest prompt. The longest episode leaves the context aside."""
    for name, (gib, completion) in ONE_GPU_RECIPES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = load_config(name, [f"model.path={write_config_json(load_config(name).model.path, Path(folder))}"])
            tokens = (config.data.max_prompt_tokens or 0) + completion
            plan = plan_episodes(config, tokens, Hardware.find(config, 1, gib))[0].plan
        (stage,) = plan.stages
        yield {
            "recipe": name,
            "episode": tokens,
            "weights and state": (stage.total - stage.in_a_pass - stage.engine) / GIB,
            "a pass": stage.in_a_pass / GIB,
            "sampling adds": stage.engine / GIB,
            "planned GiB": plan.trainer.gib,
            "room": plan.trainer.room_gib,
            "on the host": plan.host_bytes / GIB,
            "longest episode": _longest_episode(plan),
        }


def _longest_episode(plan: MemoryPlan) -> int:
    def is_too_long(tokens: int) -> bool:
        config = with_changes(plan.config, {"rollout.max_new_tokens": tokens - plan.prompt_tokens})
        return not replace(plan, config=config).trainer.fits

    lengths = range(2000, 1_000_000, 1000)
    return lengths[bisect_right(lengths, False, key=is_too_long) - 1]


def offload(rounds: int) -> Iterator[dict[str, Any]]:
    """A training step at each setting, beside `full` in one tile. A CPU takes smaller models, and shorter rows."""
    on_gpu = torch.cuda.is_available()
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    dense, sparse = shaped_like("Qwen3-8B", 4, 1024), sized("qwen3_moe", 4, 2048, (32, 4, 128), 1024, **experts)
    short, long = Job(8, 2, 1, 2048, budget=8192), Job(1, 2, 1, 32_768, budget=32_768)
    if not on_gpu:
        experts |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
        dense = sized("qwen3", 2, 512, (4, 1, 128), 1024, intermediate_size=1536)
        sparse = sized("qwen3_moe", 2, 512, (4, 1, 128), 1024, **experts)
        short, long = Job(4, 2, 1, 256, budget=512), Job(1, 2, 1, 4096)
    settings = {
        "full, in one tile": {"recompute": "full", "tile_tokens": 1 << 30},
        "full": {"recompute": "full"},
        "offload": {"recompute": "offload"},
    }
    with one_rank() as ranks:
        for name, model in (("dense", dense), ("experts", sparse)):
            for job in (short, long):
                steps = {key: _step(model, job, ranks, train) for key, train in settings.items()}
                whole, full, offloaded = take_turns(steps, rounds).values()
                row = {"model": name, "row": job.completion, "full, seconds": full}
                yield row | {"offload ÷ full": offloaded / full, "full ÷ one tile": full / whole}
                del steps


def _step(model: Any, job: Job, ranks: Ranks, train: dict[str, Any]) -> Any:
    config, episodes = replaying(job.completion, micro_batch_tokens=job.budget, **train), job.episodes(model.vocab_size)
    learner = Learner(config, random_source(model), ranks, usual_dtype(ranks.device), {})
    return lambda: learner.learn(1, assign_credit(distribute_groups(episodes, config, ranks), config, {}))
