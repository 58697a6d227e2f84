"""For any server, stock ones too: it reloads from safetensors, in a folder that it must see at the same path.

The files stay until the run ends, and each sync overwrites them, which is faster than filling new ones.
"""

import json
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.engines.base import Sender, SenderFactory
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.engines.vllm.transports.base import Transport
from megatron_grpo.errors import InputError, writing
from megatron_grpo.kernels.transfers import host_buffers
from megatron_grpo.parallel import heartbeat
from megatron_grpo.sync.buckets import Bucket, Shapes, check_complete

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_HEADER_LENGTH = struct.Struct("<Q")
_STAGING_BYTES = 1 << 26
_OWN_NAMES = re.compile(r"model-\d{3}-\d{5}\.safetensors|[0-9a-f]{8}\.run")


class FolderTransport(Transport):
    name = "folder"

    def __init__(
        self,
        loop: BackgroundLoop,
        fleet: Fleet,
        with_plugin: Collection[Server],
        shapes: Shapes,
        folder: Path,
        run: str,
    ) -> None:
        self._loop, self._fleet, self._with_plugin = loop, fleet, with_plugin
        self._shapes, self._folder = shapes, folder.absolute()
        self.sender_factory = _FolderSenderFactory(self._folder / f"{run}.run")
        if foreign := sorted(set(self._folder.glob("*.safetensors")) - set(self._own_files())):
            raise InputError(f"vLLM would load {foreign[0]} along with the run's weights; move it away")
        with writing(self._folder):
            self.close()  # a killed run's files would be loaded too
            self._folder.mkdir(parents=True, exist_ok=True)
            self.sender_factory.marker.touch()

    @contextmanager
    def receiving(self, version: int) -> Iterator[None]:
        yield
        with writing(self._folder):
            check_complete(self._read_shapes(version), self._shapes)
        self._loop.run(self._fleet.on_each(self._reload))

    def close(self) -> None:
        for path in self._own_files():
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _own_files(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if _OWN_NAMES.fullmatch(path.name))

    def _read_shapes(self, version: int) -> Iterator[Shapes]:
        """Yield the shapes in each file that this sync wrote, and remove the files of earlier syncs."""
        for path in (path for path in self._own_files() if path.suffix == ".safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(*_HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))))
            if header.pop("__metadata__")["version"] == str(version):
                yield {name: tuple(entry["shape"]) for name, entry in header.items()}
            else:
                path.unlink()

    async def _reload(self, server: Server) -> None:
        if server in self._with_plugin:
            await server.call_plugin("load_folder", folder=str(self._folder))
            return
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        response = await server.ask("POST", "/collective_rpc", body)
        if not response.is_success:
            raise await server.failure(f"could not load {self._folder}, which it must see there: {response}")


@dataclass(frozen=True)
class _FolderSenderFactory(SenderFactory):
    marker: Path  # a rank that sees it has the first rank's folder, and not one of its own node

    def can_send_from(self, device: torch.device) -> bool:
        return self.marker.exists()

    def open(self, index: int, device: torch.device) -> Sender:
        return _FolderSender(self.marker.parent, index, device)


class _FolderSender(Sender):
    def __init__(self, folder: Path, index: int, device: torch.device) -> None:
        self._folder, self._index = folder, index
        self._staging = None
        if device.type != "cpu":
            [self._staging] = host_buffers([torch.empty(_STAGING_BYTES, dtype=torch.uint8, device=device)])

    def send(self, buckets: Iterable[Bucket], version: int) -> None:
        for number, bucket in enumerate(buckets):
            path = self._folder / f"model-{self._index:03d}-{number:05d}.safetensors"
            # The safetensors library can only make a new file.
            with writing(path), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(_header(bucket, version))
                for part in bucket.data.view(torch.uint8).split(_STAGING_BYTES):
                    file.write((part if self._staging is None else self._staging[: len(part)].copy_(part)).numpy().data)
                file.truncate()
            heartbeat.beat()


def _header(bucket: Bucket, version: int) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", "version": str(version)}}
    end = 0
    for name, tensor in bucket.tensors().items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-(_HEADER_LENGTH.size + len(text)) % 64)  # align the tensors
    return _HEADER_LENGTH.pack(len(text)) + text
