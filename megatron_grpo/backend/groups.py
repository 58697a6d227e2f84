"""Megatron's process groups, for the length of a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.kernels import nvidia
from megatron_grpo.parallel.environment import COLLECTIVE_TIMEOUT
from megatron_grpo.parallel.ranks import Ranks

logger = logging.getLogger(__name__)


@contextmanager
def megatron_groups(ranks: Ranks, virtual_pipeline: int) -> Iterator[None]:
    if ranks.is_first:
        _log_optional_packages()
    layout = ranks.layout
    earlier = set(dist.distributed_c10d._world.pg_map)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_pipeline if virtual_pipeline > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    created = [group for group in dist.distributed_c10d._world.pg_map if group not in earlier]
    place = (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_context_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
    )
    assert place == ranks.place, f"Megatron puts rank {ranks.rank} at {place}, but we expect {ranks.place}"
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is random, but its layers ask for the tracker
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
    # Megatron only forgets its groups, and their threads would live on. After a failure, this could block.
    for group in created:
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)


def _log_optional_packages() -> None:
    statuses = {package: nvidia.status(package) for package in nvidia.PACKAGES}
    for package, status in statuses.items():
        if status.installed and status.problem:
            logger.warning("not using %s, which %s", package, status.problem)
    if working := [package for package, status in statuses.items() if not status.problem]:
        logger.info("using the fused optimizers of %s", working[0])  # Megatron prefers them in this order
