"""Share a SLURM job's nodes between the trainer and vLLM. `submit` asks before the queue, and the job again."""

from dataclasses import dataclass

from megatron_grpo.config import Config
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.environment import is_loopback
from megatron_grpo.parallel.layout import Layout


@dataclass(frozen=True)
class Placement:
    trainer_nodes: int
    ranks_per_node: int
    layout: Layout
    servers_per_node: int  # on each of the other nodes
    gpus_per_server: int


def place(config: Config, nodes: int, gpus: int) -> Placement:
    """Share out `nodes` nodes with `gpus` GPUs each."""
    slurm = config.slurm
    if not str(config.output_dir).isprintable():
        raise InputError(f"output_dir: a SLURM job cannot use {str(config.output_dir)!r}: it has a control character")
    trainer_nodes, ranks = nodes - slurm.vllm_nodes, slurm.ranks_per_node or gpus or 1
    if trainer_nodes < 1:
        raise InputError(f"slurm.vllm_nodes={slurm.vllm_nodes} leaves none of the job's {nodes} node(s) to train")
    if nodes == 1 and gpus and config.parallel.data and not slurm.ranks_per_node and has_server_gpus(config):
        ranks = Layout.resolve(config.parallel).world_size  # as `train` would: the servers get the rest
    if gpus and ranks > gpus:
        raise InputError(f"slurm.ranks_per_node={ranks} needs a GPU for each rank, but a node has {gpus}")
    try:
        layout = Layout.resolve(config.parallel, trainer_nodes * ranks)
    except InputError as error:
        raise InputError(f"the job trains on {trainer_nodes} node(s) with {ranks} rank(s) each: {error}") from None
    if slurm.vllm_nodes:
        _check_server_nodes(config, gpus)
    elif config.engine == "vllm" and not config.vllm.urls:
        _check_servers_beside_trainer(config.vllm, nodes, spare_gpus=gpus - ranks if gpus else None)
    tensor = config.vllm.tensor
    return Placement(trainer_nodes, ranks, layout, gpus // tensor or 1, tensor if gpus else 0)


def has_server_gpus(config: Config) -> bool:
    """Whether some of the job's GPUs only generate."""
    return config.engine == "vllm" and not config.vllm.urls and not config.vllm.colocate


def _check_server_nodes(config: Config, gpus: int) -> None:
    if config.rollout.engine != "vllm":
        raise InputError(f"slurm.vllm_nodes needs rollout.engine: vllm, not {config.rollout.engine}")
    for key in ("urls", "colocate", "devices", "servers"):
        if getattr(config.vllm, key):
            raise InputError(f"vllm.{key} cannot be set with slurm.vllm_nodes, which fills those nodes with servers")
    if 0 < gpus < config.vllm.tensor:
        raise InputError(f"vllm.tensor={config.vllm.tensor} needs that many GPUs on one node, but a node has {gpus}")


def _check_servers_beside_trainer(vllm: VllmConfig, nodes: int, spare_gpus: int | None) -> None:
    needed = vllm.tensor * (vllm.servers or 1)
    if spare_gpus is not None and spare_gpus < needed and not vllm.colocate:
        raise InputError(
            f"vLLM needs {needed} GPU(s), and the trainer leaves {spare_gpus}; "
            "set slurm.vllm_nodes, a lower slurm.ranks_per_node, or vllm.colocate=true"
        )
    if nodes > 1 and is_loopback(vllm.host):
        raise InputError(
            f"other nodes cannot reach servers on vllm.host={vllm.host}; "
            "set slurm.vllm_nodes, or on a network that you trust, vllm.host=0.0.0.0"
        )
