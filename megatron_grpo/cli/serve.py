"""`megatron-grpo serve`: one vLLM server for a config's model, in the foreground. If it dies, it starts again."""

import argparse
import asyncio
import logging
import signal
import socket

import torch

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import load_config
from megatron_grpo.engines.vllm.launch.command import ServerSpec, assign_gpus, servable
from megatron_grpo.engines.vllm.launch.process import ServerProcess
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import InputError
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.session.models import open_policy

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 picks a free one")


def run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    settings = config.vllm
    if len(settings.devices) > settings.tensor:
        raise InputError(f"serve starts one server, so vllm.devices must list vllm.tensor ({settings.tensor}) GPUs")
    gpus = assign_gpus(settings.model_copy(update={"servers": 1}), torch.cuda.device_count(), trainer=0)[0]
    dtype = resolve_dtype(config.model.dtype, torch.device("cuda" if gpus else "cpu"))
    source, float32_logits = open_policy(config, None, weights=True), config.model.float32_logits
    routing = config.algorithm.router_replay == "sampler"
    images = config.data.processor_kwargs if source.architecture.has_served_tower else None
    with servable(source, dtype) as model:
        spec = ServerSpec(settings, model, dtype, None, gpus, float32_logits, source, routing, images)
        process = ServerProcess(spec, log=None, port=options.port)
        try:
            asyncio.run(_serve(process, Server(process.url, settings.timeout, process=process), settings.start_timeout))
        except asyncio.CancelledError:
            logger.info("Stopping vLLM")
        finally:
            process.stop()


async def _serve(process: ServerProcess, server: Server, start_timeout: float) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    url = process.url_from_elsewhere(socket.gethostname())
    try:
        while True:
            await server.wait_until_healthy(start_timeout)
            logger.info("vLLM is ready. Attach with: rollout.engine=vllm 'vllm.urls=[%s]'", url)
            while process.running:
                await asyncio.sleep(0.2)
            logger.warning("%s has ended, and starts again; its output above says why", server)
            process.restart()
    finally:
        await server.close()
