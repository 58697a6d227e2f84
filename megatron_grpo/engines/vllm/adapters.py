"""Send servers the adapter alone, through a folder that they must see at the same path."""

import json
import re
import shutil
from itertools import count
from pathlib import Path

import torch

from megatron_grpo.engines.vllm.protocol import SCORING_ROUTE, UnusableError, read_scores, scoring_body
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import writing
from megatron_grpo.models.lora.adapter import Adapter, Read
from megatron_grpo.models.lora.peft_tensors import peft_tensors
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megatron_grpo.models.storage.tensor_files import save_tensors

NAME = "megatron-grpo"  # always the same, so that running requests go on with the new adapter
_LOAD_ROUTE = "/v1/load_lora_adapter"
_OWN_NAMES = re.compile(r"adapter-[0-9a-f]{8}-\d+")
_TRIAL_TOKENS = 24
_LEAST_EFFECT = 1e-3  # by which a trial adapter must move the mean log-prob


class AdapterFolders:
    """Writes each adapter to a new path, as vLLM's caches go by the path, and removes those before it."""

    def __init__(self, adapter: Adapter, parent: Path, run: str) -> None:
        self._adapter, self._parent, self._run, self._numbers = adapter, parent.absolute(), run, count()

    def write(self, read: Read) -> Path:
        """Write a new folder. The scales go into the Bs, so that a server need not read PEFT's patterns."""
        adapter, rank = self._adapter, max(size.rank for size in self._adapter.sizes.values())
        scales = adapter.scales
        tensors = peft_tensors(
            adapter, lambda name: read(name).float() * scales[name] if name in scales else read(name)
        )
        targets = sorted({key.rpartition(".")[2] for key in adapter.sizes})
        with writing(folder := self._parent / f"adapter-{self._run}-{next(self._numbers)}"):
            self.clear()
            folder.mkdir(parents=True)
            save_tensors(dict(tensors), folder / ADAPTER_WEIGHTS)
            (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))
        return folder

    def clear(self) -> None:
        for path in self._parent.glob("adapter-*"):
            if _OWN_NAMES.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


async def load(server: Server, folder: Path) -> None:
    """Have the server load the adapter, or raise `UnusableError`."""
    reply = await server.ask("POST", _LOAD_ROUTE, {"lora_name": NAME, "lora_path": str(folder), "load_inplace": True})
    if not reply.is_success:
        raise UnusableError(f"it answered {_LOAD_ROUTE} with {reply}")


async def unload(server: Server) -> None:
    """Unload any adapter, as a server dies if asked for one whose folder is gone. One that has none answers 404."""
    await server.ask("POST", "/v1/unload_lora_adapter", {"lora_name": NAME})


async def find_problem(server: Server, adapter: Adapter, folders: AdapterFolders, max_tokens: int) -> str | None:
    """Return why the server cannot use the adapter, if it cannot. vLLM silently skips names that it does not expect.

    A young adapter is too weak to show that. So each kind of projection in turn gets a strong B, which must move the
    server's log-probs away from those without it, and from those of the turn before.
    """
    ids = torch.linspace(0, adapter.model.vocab_size - 1, min(_TRIAL_TOKENS, max(2, max_tokens - 1))).long().tolist()

    async def scores() -> torch.Tensor:
        return torch.tensor(read_scores(await server.ask("POST", SCORING_ROUTE, scoring_body(ids, NAME)), ids))

    try:
        await load(server, folders.write(_trial(adapter, None)))
        plain, before = await scores(), await scores()
        least = max(_LEAST_EFFECT, 4 * (plain - before).abs().mean().item())
        for kind in dict.fromkeys(pair.projection.name for _, pair in adapter.pairs()):
            await load(server, folders.write(_trial(adapter, kind)))
            moved = await scores()
            if min((moved - other).abs().mean() for other in (plain, before)) < least:
                return f"{server} ignores an adapter on {kind}"
            before = moved
    except UnusableError as error:
        return f"{server} could not use an adapter: {error}"
    return None


def _trial(adapter: Adapter, kind: str | None) -> Read:
    """Return random factors for one kind of projection, which change it by about the size of a usual weight."""
    generator = torch.Generator().manual_seed(0)

    def read(name: str) -> torch.Tensor:
        shape = adapter.shapes[name]
        if f".{kind}.lora_" not in name:
            return torch.zeros(shape)
        return torch.randn(shape, generator=generator) / (shape[1] ** 0.5 * (adapter.scales.get(name) or 1.0))

    return read
