"""The section for `rollout.engine: vllm`."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from megatron_grpo.config.sections.base import MAX_RANKS, Location, Section

# Flags that decide where the run finds a server, or which devices it takes.
_RESERVED_FLAGS = {
    "--host": "set vllm.host",
    "--port": "a run picks free ports, and `serve` takes --port",
    "--uds": "the run talks to its servers over TCP",
    "--tensor-parallel-size": "set vllm.tensor",
    "-tp": "set vllm.tensor",
    "--data-parallel-size": "set vllm.servers",
    "-dp": "set vllm.servers",
    "--api-key": "set VLLM_API_KEY in the environment",
}


def _check_urls(urls: tuple[str, ...]) -> tuple[str, ...]:
    # OpenAI clients are given URLs that end in /v1, so people paste those.
    urls = tuple(url.rstrip("/").removesuffix("/v1") for url in urls)
    for url in urls:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        if urls.count(url) > 1:
            raise ValueError(f"{url} is listed twice")
    return urls


Urls = Annotated[tuple[str, ...], AfterValidator(_check_urls)]


class VllmConfig(Section):
    """vLLM servers. docs/vllm.md has the details."""

    executable: Annotated[str, Location.PROGRAM] = Field("vllm", min_length=1)
    """The `vllm` program, which may live in another environment."""
    urls: Urls = ()
    """Running servers to attach to. With none, the run starts and stops its own."""
    colocate: bool = False
    """Trainer and servers share GPUs and take turns: the servers sleep while the trainer trains."""
    transport: Literal["auto", "broadcast", "shared", "folder"] = "auto"
    """How weights travel. auto: shared to workers on the sender's device, broadcast to the others, and folder if a
    server lacks our plug-in."""
    merge_lora: bool = False
    """With LoRA, send merged weights even to servers that could take the adapter alone. They then generate faster."""
    images: bool | None = None
    """Whether servers load the vision tower. null: if the data has images or it is trained; not for tools alone."""
    servers: int | None = Field(None, ge=1, le=MAX_RANKS)
    """Servers to start. null: as many as the devices allow, and one on CPU."""
    tensor: int = Field(1, ge=1, le=MAX_RANKS)
    """Tensor-parallel size of each server."""
    devices: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """GPUs for the servers, counted among the visible ones. Empty: those that the trainer leaves free on the first
    node, or with `colocate` those that it uses."""
    memory_share: float | None = Field(None, gt=0, le=1)
    """The share of each device's memory that a server takes. null: 0.85, or 0.5 with `colocate`; on CPU, a 1 GiB
    KV cache."""
    extra_args: tuple[str, ...] = ()
    """More arguments for `vllm serve`, such as [--max-num-seqs=512, --enforce-eager]."""
    host: str = Field("127.0.0.1", min_length=1)
    """The address that servers bind to. A run on several nodes needs 0.0.0.0 or the first node's address, and then
    anyone who can reach it controls the servers."""
    max_requests: int = Field(512, ge=1)
    """Requests in flight for each server. The DP leaders share the total, and each spreads its part evenly."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """The run ends if, right after a sync, a server's log-probs differ from the trainer's by more than this on average.
    null: 0.4; 1.5 for a quantized server; 0.02 for a dense float32 model on CPU."""
    timeout: float = Field(300.0, gt=0)
    """Seconds that a server may go without producing a token or an answer before it counts as lost."""
    start_timeout: float = Field(1200.0, gt=0)
    """Seconds that a server may take to start."""

    @property
    def started_share(self) -> float:
        """The share of each GPU that a server takes if we start it."""
        return self.memory_share or (0.5 if self.colocate else 0.85)

    @property
    def expected_share(self) -> float:
        """The largest share of each GPU that a server takes: all of it, where the config does not tell."""
        resized = any(word in argument for argument in self.extra_args for word in ("memory", "blocks", "config"))
        return 1.0 if resized or (self.urls and not self.memory_share) else self.started_share

    @field_validator("extra_args")
    @classmethod
    def _check_extra_args(cls, arguments: tuple[str, ...]) -> tuple[str, ...]:
        for argument in arguments:
            flag = argument.partition("=")[0].replace("_", "-")
            if flag in _RESERVED_FLAGS:
                raise ValueError(f"cannot hold {flag}: {_RESERVED_FLAGS[flag]}")
            if flag.startswith("--") and " " in flag:
                raise ValueError(f"{argument!r} is two arguments; write {argument.replace(' ', '=', 1)}")
        return arguments

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        count = len(self.devices)
        if len(set(self.devices)) < count:
            raise ValueError("devices lists a GPU twice")
        if count % self.tensor != 0:
            raise ValueError(f"tensor ({self.tensor}) must divide the number of devices ({count})")
        if count and self.servers and self.servers * self.tensor != count:
            raise ValueError(f"servers × tensor is {self.servers * self.tensor}, but devices lists {count}")
        return self
