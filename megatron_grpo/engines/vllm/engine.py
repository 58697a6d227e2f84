"""The engine: one set of servers that leader 0 starts and feeds, and that every leader generates with."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from megatron_grpo.config import Config
from megatron_grpo.engines.base import Engine, EngineContext, Probe, Sender
from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.engines.vllm import adapters
from megatron_grpo.engines.vllm.checks import ServerFeatures, check_server
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.generation import Generation
from megatron_grpo.engines.vllm.images import ImageSender
from megatron_grpo.engines.vllm.launch.command import ServerSpec, assign_gpus, reason_to_merge, servable
from megatron_grpo.engines.vllm.launch.process import ServerProcess
from megatron_grpo.engines.vllm.launch.restarts import Restarts
from megatron_grpo.engines.vllm.protocol import UnusableError, WeightVersion, check_temperature
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.engines.vllm.slots import RequestSlots
from megatron_grpo.engines.vllm.transports.base import Transport
from megatron_grpo.engines.vllm.transports.folder import FolderTransport
from megatron_grpo.engines.vllm.transports.stream import StreamTransport
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.models import open_model
from megatron_grpo.models.lora import Adapter
from megatron_grpo.parallel.environment import is_loopback
from megatron_grpo.parallel.open_files import reserve_open_files
from megatron_grpo.records import Completion, Request
from megatron_grpo.sync.buckets import Bucket, Form, checked, on_host

logger = logging.getLogger(__name__)

_SPARE_CONNECTIONS = 32  # to each server, for probes and control
_HOST_ADVICE = (
    "set vllm.host=0.0.0.0 to let other nodes reach the servers, on a trusted network only: they have no authentication"
)


class VllmEngine(Engine):
    def __init__(self, config: Config, context: EngineContext) -> None:
        self._settings, self._context = config.vllm, context
        # A job's vLLM nodes run `serve`, which starts its server again.
        self._starts_again = context.recovers and (not config.vllm.urls or bool(config.slurm.vllm_nodes))
        self._float32_logits = config.model.float32_logits
        self._processor_kwargs = config.data.processor_kwargs if context.serves_images else None
        self._folder = config.output_dir / "vllm"
        self.receives_weights = context.leader_index == 0
        self._processes: list[ServerProcess] = []
        self._servers: list[Server] = []
        self._features: dict[Server, ServerFeatures] = {}  # on the first leader
        self._transport: Transport | None = None
        self._sender: Sender | None = None
        self._restarts: Restarts | None = None  # on the first leader
        self._adapter_folders: adapters.AdapterFolders | None = None  # on the first leader, if servers take the adapter
        self._loaded: WeightVersion | None = None  # what the servers hold, if that is complete
        self._has_synced = False
        self._asleep = False
        self._scratch = ExitStack()
        check_temperature(config.rollout.temperature)
        for name in config.data.evaluated:
            check_temperature(config.eval_of(name).temperature)
        self.loop = BackgroundLoop()
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    @property
    def urls(self) -> list[str]:
        return [server.url for server in self._servers]

    async def sample(self, request: Request) -> Completion:
        return await self._generation.sample(request)

    def forget_prefixes(self) -> None:
        self._slots.forget_prompts()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.loop.run(self._generation.pause())
        try:
            if self._restarts:
                self.loop.run(self._restarts.poll_servers())
            self._share_lost_servers()  # so that the sync does not wait for a server that another leader has lost
            yield
            self._share_lost_servers()  # so that no leader samples from one that missed it
        finally:
            self.loop.run(self._generation.unpause())

    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        with self.receiving(version):
            if self.sender_factory:
                self._sender = self._sender or self.sender_factory.open(0, self._context.device)
                self._sender.send_or_drain(buckets, version)

    def wanted_forms(self) -> Sequence[Form]:
        if not self._adapter_folders:
            return ["merged"]
        # An attached server may hold another checkpoint, or an earlier run's weights.
        return ["base", "adapter"] if self._settings.urls and not self._has_synced else ["adapter"]

    def load_adapter(self, buckets: Iterable[Bucket], version: int) -> None:
        with self._updating(version):
            if self._adapter_folders and self._context.adapter:
                folder = self._adapter_folders.write(
                    on_host(checked(buckets, self._context.adapter.shapes)).__getitem__
                )
                self.loop.run(self._fleet.on_each(lambda server: self._load_adapter(server, folder)))

    @contextmanager
    def receiving(self, version: int) -> Iterator[None]:
        with self._updating(version), self._transport.receiving(version) if self._transport else nullcontext():
            yield

    @property
    def is_down(self) -> bool:
        return not self._fleet.alive

    @property
    def is_synced(self) -> bool:
        return not self.is_down and not (self._transport and self._transport.is_broken)

    @property
    def needs_recovery(self) -> bool:
        return not self.is_synced or bool(self._restarts and self._restarts.due)

    def recover(self, is_stopping: Callable[[], bool]) -> None:
        self._share_lost_servers()
        ready = self._restarts.run(is_stopping) if self._restarts else []
        self.loop.run(self._fleet.take_back(self._context.gather(list(map(self._servers.index, ready)))[0]))
        if self._settings.urls and ready:  # it may hold other weights, and requests that were given up
            self._has_synced = False
        if self._asleep and ready:  # the trainer is about to need their memory
            self._call_all(self._sleep_route, ready)
        if isinstance(self._transport, StreamTransport) and not self.is_down:  # its groups have other members now
            if self._sender:
                self._sender.close()
            self._transport.close()
            self._sender = None
            self._open_transport()

    def probe(self, requests: Sequence[Request]) -> list[Probe]:
        answers = self._fleet.on_each(lambda server: together(self._generation.complete(server, r) for r in requests))
        limit = self._settings.max_logprob_gap
        return [
            Probe(str(server), requests[0].prompt_ids, completions, limit or self._features[server].max_gap)
            for server, completions in self.loop.run(answers).items()
        ]

    def release(self) -> None:
        self._set_state(None, asleep=True)
        self._share_lost_servers()
        self._call_all(self._sleep_route)
        for server, process in zip(self._servers, self._processes, strict=False):
            if server.lost_because:  # the trainer is about to need its memory
                process.stop()

    def resume(self) -> None:
        if self._loaded is None and not self.is_down:
            raise RunError("vLLM dropped its weights when it went to sleep, so load_weights must come before resume")
        self._call_all("/wake_up?tags=kv_cache")
        self._share_lost_servers()
        self._set_state(self._loaded, asleep=False)

    def close(self) -> None:
        try:
            self.loop.close(self._disconnect)
        finally:
            for process in self._processes:
                process.ask_to_stop()
            for process in self._processes:
                process.stop()
            if self._sender:
                self._sender.close()
            if self._transport:
                self._transport.close()
            if self._adapter_folders and not self._settings.urls:  # an attached server may read the last one again
                self._adapter_folders.clear()
            self._scratch.close()

    @property
    def _sleep_route(self) -> str:
        # Level 1 keeps the weights in host memory, which is of use only if the next sync brings just an adapter.
        return f"/sleep?level={1 if self._adapter_folders else 2}"

    @contextmanager
    def _updating(self, version: int) -> Iterator[None]:
        weights = WeightVersion(version, self._run)
        self._set_state(None, self._asleep)
        # A failure leaves the servers paused, so that nobody samples from half an update.
        if self._asleep:
            self._call_all("/wake_up?tags=weights")
        elif self._has_synced:
            self._call_all("/pause?mode=keep&clear_cache=false")
        else:  # an attached server may hold a dead run's requests
            self._call_all("/pause?mode=abort")
        yield
        if self._transport:
            if not self.is_synced:
                return
            self.loop.run(self._fleet.on_each(lambda server: self._publish(server, weights)))
        self._has_synced = True
        self._set_state(weights, self._asleep)

    def _connect(self) -> None:
        settings, gather = self._settings, self._context.gather
        nodes = set(gather(socket.gethostname()))
        if len(nodes) > 1 and not settings.urls and is_loopback(settings.host):
            raise InputError(f"the run spans {len(nodes)} nodes; {_HOST_ADVICE}")
        self._run = gather(secrets.token_hex(4))[0]
        places = gather(self._prepare_servers() if self.receives_weights else None)[0]
        if not self.receives_weights:
            self._servers = [Server(url, settings.timeout, log) for url, log in places]
            self._fleet = Fleet(self._servers, warns=False, recovers=self._starts_again)
            self.loop.run(together(map(self._check_reachable, self._servers)))
        self._slots = RequestSlots(
            self._servers, settings.max_requests, self._context.leader_index, self._context.leader_count
        )
        reserve_open_files("vllm.max_requests", self._slots.share + _SPARE_CONNECTIONS * len(self._servers))
        adapter = gather(adapters.NAME if self._adapter_folders else None)[0]
        context, images = self._context, None
        if context.tower and context.serves_images:
            images = ImageSender(context.tower.processor, context.dtype, self._run)
        self._generation = Generation(self._fleet, self._slots, context.routed, adapter, images)
        self.loop.start(self._generation.watch())

    def _prepare_servers(self) -> list[tuple[str, Path | None]]:
        """Start or attach, check, and open the transport. Return each server's URL and log."""
        settings, context = self._settings, self._context
        if settings.urls:
            self._servers = [Server(url, settings.timeout) for url in settings.urls]
        else:
            self._start_servers()
        self.loop.run(together(server.wait_until_healthy(settings.start_timeout) for server in self._servers))
        features = self.loop.run(together(check_server(server, settings, context) for server in self._servers))
        self._features = dict(zip(self._servers, features, strict=True))
        self._fleet = Fleet(self._servers, warns=True, recovers=self._starts_again)
        # such a server would return to a full device
        if context.recovers and not (settings.urls and settings.colocate):
            self._restarts = Restarts(self.loop, self._fleet, self._processes, self._get_ready_again)
        if settings.urls:  # an earlier run may have left them asleep
            for part in ("weights",) if settings.colocate else ("weights", "kv_cache"):
                self.loop.run(together(server.call(f"/wake_up?tags={part}") for server in self._servers))
            self._unload_adapters()
        if context.adapter:
            self._choose_form(context.adapter)
        logger.info("vLLM is ready; weight transport: %s", self._open_transport().name)
        return [(url, server.log) for url, server in zip(self._public_urls(), self._servers, strict=True)]

    async def _get_ready_again(self, server: Server) -> None:
        await server.wait_until_healthy(self._settings.start_timeout)
        if await check_server(server, self._settings, self._context) != self._features[server]:
            raise InputError(f"{server} has come back with other settings")

    def _public_urls(self) -> Sequence[str]:
        # This is the first rank, which the others have already reached at that address. Node names may not resolve.
        machine = os.environ.get("MASTER_ADDR") or socket.gethostname()
        return self._settings.urls or [process.url_from_elsewhere(machine) for process in self._processes]

    def _open_transport(self) -> Transport:
        settings, context, urls = self._settings, self._context, self._public_urls()
        loop, fleet, folder = self.loop, self._fleet, self._folder / "weights"
        with_plugin = {server for server in self._servers if self._features[server].has_plugin}
        if settings.transport == "folder" or len(with_plugin) < len(self._servers):
            self._transport = FolderTransport(loop, fleet, with_plugin, context.shapes, folder, self._run)
        else:
            self._transport = StreamTransport(loop, fleet, urls, context, settings.transport, self._run)
        self.sender_factory = self._transport.sender_factory
        return self._transport

    def _choose_form(self, adapter: Adapter) -> None:
        self._adapter_folders = folders = adapters.AdapterFolders(adapter, self._folder, self._run)
        if reason := reason_to_merge(adapter, self._settings):
            logger.info("vLLM gets merged weights, as %s", reason)
        elif reason := self.loop.run(self._try_adapters(adapter, folders)):
            logger.warning("vLLM gets merged weights, which take longer to send, as %s", reason)
        else:
            logger.info("vLLM gets the adapter alone")
            return
        self._unload_adapters()
        folders.clear()
        self._adapter_folders = None

    def _unload_adapters(self) -> None:
        with_lora = (server for server, features in self._features.items() if features.has_lora)
        self.loop.run(together(map(adapters.unload, with_lora)))

    async def _try_adapters(self, adapter: Adapter, folders: adapters.AdapterFolders) -> str | None:
        """Return why the servers cannot take adapters, or None if they can."""
        for server in self._servers:
            if not self._features[server].has_lora:
                return (
                    f"{server} runs without --enable-lora"
                    if self._settings.urls
                    else "it cannot read the model's files"
                )
            if self._settings.urls:  # an earlier run may have left it asleep, or paused
                for path in ("/wake_up?tags=kv_cache", "/pause?mode=abort", "/resume"):
                    await server.call(path)
            if reason := await adapters.find_problem(server, adapter, folders, self._context.max_tokens):
                return reason
        return None

    async def _load_adapter(self, server: Server, folder: Path) -> None:
        try:
            await adapters.load(server, folder)
        except UnusableError as error:
            raise await server.failure(f"did not load the adapter: {error}") from None

    def _start_servers(self) -> None:
        settings, context = self._settings, self._context
        visible = torch.cuda.device_count() if context.device.type == "cuda" else 0
        source = context.quantized or open_model(str(context.model_folder), audit=False)
        source = replace(source, adapter=context.adapter, described_in=context.described_in)
        model, routing = self._scratch.enter_context(servable(source, context.dtype)), context.routed is not None
        for index, gpus in enumerate(assign_gpus(settings, visible, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))):
            spec = ServerSpec(
                settings,
                model,
                context.dtype,
                context.max_tokens,
                gpus,
                self._float32_logits,
                source,
                routing,
                self._processor_kwargs,
            )
            log = self._folder / f"server-{index}.log"
            process = ServerProcess(spec, log)
            self._processes.append(process)
            self._servers.append(Server(process.url, settings.timeout, log, process))
            logger.info("Starting vLLM at %s, with its log in %s", process.url, log)

    async def _check_reachable(self, server: Server) -> None:
        if not await server.is_healthy(self._settings.timeout):
            advice = "vllm.urls must work on every node" if self._settings.urls else _HOST_ADVICE
            raise InputError(f"DP leader {self._context.leader_index} cannot reach {server}; {advice}")

    async def _publish(self, server: Server, weights: WeightVersion) -> None:
        # Loading weights does not clear the prefix cache. Running requests lose their context too, and recompute it.
        if not (await server.call("/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise await server.failure("could not clear its prefix cache")
        if self._context.serves_images:  # it keeps what the tower has computed
            await server.call("/reset_encoder_cache")
        await server.call("/update_weight_version", {"new_version": weights.label})
        if not self._asleep:
            await server.call("/resume")

    async def _disconnect(self) -> None:
        if self._transport and self._settings.urls:
            await self._transport.leave()
        await together(server.close() for server in self._servers)

    def _call_all(self, path: str, among: Sequence[Server] | None = None) -> None:
        if self.receives_weights:
            self.loop.run(self._fleet.on_each(lambda server: server.call(path), among))

    def _set_state(self, loaded: WeightVersion | None, asleep: bool) -> None:
        self._loaded, self._asleep = loaded, asleep
        self._generation.weights = None if asleep else loaded
        if self._generation.weights:
            self.loop.run(self._fleet.serve())

    def _share_lost_servers(self) -> None:
        """Give up the servers that any leader has lost. All leaders call it together."""
        self.loop.run(self._fleet.lose_all(self._context.gather(self._fleet.lost_servers)))
