"""The devices, flags and environment of a server that we start."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.chat.tokenizer import load_tokenizer
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import EXTENSION
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.families import BORROWED
from megatron_grpo.models.layers import Attention, DeltaNet
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.storage.files import read_json, weight_files
from megatron_grpo.parallel.environment import users_environment
from megatron_grpo.sync.folder import write_description

_PLUGIN_FOLDER = Path(__file__).parents[1] / "plugin"
# Beside Hugging Face's files, a Mistral folder may have params.json, tekken.json and consolidated.safetensors.
HUB_FORMAT = ("--config-format=hf", "--tokenizer-mode=hf", "--load-format=hf")
_ONLY_IMAGES = '--limit-mm-per-prompt={"video": 0, "audio": 0}'
_CPU_CACHE_BYTES = 2**30
_SERVED_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
_TIKTOKEN = "tiktoken.model"  # Kimi's, whose class is in the folder's code
# With torchrun's variables, a server would try to join the trainer's process group.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_RANK_PREFIXES = ("TORCHELASTIC_", "GROUP_", "ROLE_")
# These would hand the trainer's packages, such as another torch, to a vLLM that has an environment of its own.
_PYTHON_VARIABLES = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "PYTHONPLATLIBDIR",
    "PYTHONEXECUTABLE",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
)
_LIBRARY_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
RELOAD_MODE = "VLLM_RELOAD_MODE"
FIRST_DIRECT_RELEASE = (0, 34)
# With these flags a server refuses to start in the direct reload mode. A file of settings may hold any of them.
_NOT_DIRECT = re.compile(r"-q(=.*)?|--(config(=.*)?|[\w.-]*(quantization|offload|speculative|lora).*)", re.DOTALL)


@dataclass(frozen=True)
class ServerSpec:
    """All that is needed to start one server, apart from its port."""

    settings: VllmConfig
    model: str
    dtype: torch.dtype
    max_tokens: int | None  # None: as many as the model and the memory allow
    gpus: tuple[int, ...]  # empty on a CPU
    float32_logits: bool = False
    source: ModelSource | None = None  # what `model` is, or was made from
    returns_routing: bool = False
    processor_kwargs: Mapping[str, Any] | None = None  # None: it takes no images

    @property
    def starts_empty(self) -> bool:
        return bool(self.source and not _loads_as_stored(self.source))

    @property
    def lora_rank(self) -> int | None:
        """The `--max-lora-rank` of a server that takes adapters. One on random weights could not show that it does."""
        adapter = self.source.adapter if self.source else None
        if not adapter or self.starts_empty or reason_to_merge(adapter, self.settings):
            return None
        return _served_rank(adapter)

    def command(self, port: int) -> list[str]:
        settings = self.settings
        flags = [
            f"--host={settings.host}",
            f"--port={port}",
            f"--dtype={str(self.dtype).removeprefix('torch.')}",
            f"--max-model-len={self.max_tokens or 'auto'}",
            f"--tensor-parallel-size={settings.tensor}",
            "--logprobs-mode=processed_logprobs",  # the default ignores the temperature
            "--generation-config=vllm",  # not the model's generation_config.json
            "--enable-scale-out",  # the route for token ids
            "--disable-uvicorn-access-log",
            f"--worker-extension-cls={EXTENSION}",
            *HUB_FORMAT,
        ]
        if self.starts_empty:
            # vLLM knows fewer names than transformers, and a sync sets all weights anyway. Such a folder's config
            # may name a class with no head, which vLLM would serve for embeddings.
            flags[-1:] = ["--load-format=dummy", "--runner=generate"]
        if self.processor_kwargs is not None:  # it sizes its caches for the largest image that these allow
            flags += [
                _ONLY_IMAGES,
                "--no-mm-device-do-normalize",
                f"--mm-processor-kwargs={json.dumps(self.processor_kwargs)}",
            ]
        elif self.source and self.source.architecture.vision:
            flags.append("--language-model-only")  # a sync has no weights for the tower
        if self.returns_routing:
            flags.append("--enable-return-routed-experts")
        if self.lora_rank:
            flags += ["--enable-lora", f"--max-lora-rank={self.lora_rank}"]
        if not self.gpus:
            flags += self._cpu_flags()
        elif settings.colocate:
            flags.append("--enable-sleep-mode")
        if self.gpus or settings.memory_share:
            flags.append(f"--gpu-memory-utilization={settings.started_share}")
        else:
            flags.append(f"--kv-cache-memory-bytes={_CPU_CACHE_BYTES}")
        extra_args = _with_float32_head(settings.extra_args) if self.float32_logits else settings.extra_args
        return [find_executable(self.settings), "serve", self.model, *flags, *extra_args]

    def environment(self) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in users_environment().items()
            if name not in _RANK_VARIABLES and not name.startswith(_RANK_PREFIXES)
        }
        executable = Path(find_executable(self.settings))
        if not _runs_our_python(executable):
            inherited = _without_our_python(inherited)
        defaults = {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"}
        required = {
            "VLLM_SERVER_DEV_MODE": "1",  # the routes for pausing, sleeping and loading weights
            # A server's own processes are all on this machine.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": _prepend(_PLUGIN_FOLDER, inherited.get("PYTHONPATH")),
            "PATH": _prepend(executable.parent, inherited.get("PATH")),  # vLLM compiles with its environment's tools
        }
        if self.source and any(rope.stretched_to for rope in self.source.architecture.ropes):
            # vLLM computes all of YaRN's positions, but takes max_position_embeddings for their end.
            required["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        if self.lora_rank:
            required["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        elif can_reload_directly(self.settings):
            defaults[RELOAD_MODE] = "direct"
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = [visible.split(",")[index].strip() if visible else str(index) for index in self.gpus]
            required["CUDA_VISIBLE_DEVICES"] = ",".join(names)
            for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
                inherited.pop(name, None)  # the trainer's; expandable segments break vLLM's sleep mode
        else:
            required["VLLM_TARGET_DEVICE"] = "cpu"
            # The trainer needs the same cores, so neither pin threads to them nor spin on them.
            defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_WAIT_POLICY": "PASSIVE"}
            # The sampler compiles despite --enforce-eager, which holds up the first request for many seconds.
            defaults["TORCHDYNAMO_DISABLE"] = "1"  # with TORCH_COMPILE_DISABLE, a whole-graph compile raises
            if self.settings.tensor == 1:
                defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process fewer to start and to poll
        return defaults | inherited | required

    def _cpu_flags(self) -> list[str]:
        if self.returns_routing:
            raise InputError(
                "algorithm.router_replay=sampler needs vLLM on GPUs, as it returns routing only from a model runner "
                "that needs Triton. On a CPU, set algorithm.router_replay=trainer or rollout.engine=torch"
            )
        # A seeded request whose prompt is cut in two rewinds its generator, which kills a CPU server.
        flags = ["--enforce-eager", "--no-enable-chunked-prefill"]
        vision = self.source and self.source.architecture.vision
        if self.processor_kwargs is not None and vision and vision.two_way != "none":
            raise InputError("on a CPU, vLLM cannot attend both ways within Gemma's images; set rollout.engine=torch")
        if self.source and any(isinstance(layer.mixer, DeltaNet) for layer in self.source.architecture.kinds):
            if self.dtype != torch.bfloat16:  # the server would start, and die of its first request
                raise InputError("on a CPU, vLLM runs linear attention only in bfloat16; set model.dtype=bfloat16")
            flags.append("--no-enable-prefix-caching")  # to cache their states, it must cut prompts
        return flags


@contextmanager
def servable(source: ModelSource, dtype: torch.dtype) -> Iterator[str]:
    """Yield a folder to start a server from: the source's or, if that will not do, one with what the trainer reads.

    vLLM would load every safetensors file of a folder that has no index, and it needs an adapter's tokenizer too.
    """
    weights = weight_files(source.folder)
    has_strays = set(source.folder.glob("*.safetensors")) - set(weights)
    if _loads_as_stored(source) and not has_strays and not source.described_in:
        yield str(source.folder)
        return
    with tempfile.TemporaryDirectory(prefix="megatron-grpo-served-") as name:
        write_description(source.description, folder := Path(name), dtype)
        if (folder / _TIKTOKEN).is_file():
            _replace_own_code(folder)
        for index, path in enumerate(weights if _loads_as_stored(source) else ()):
            (folder / f"model-{index}.safetensors").symlink_to(path.absolute())
        yield name


def _loads_as_stored(source: ModelSource) -> bool:
    """A server that loaded quantized weights could not take the trainer's, and none may run a folder's code.

    Under `model.quantize`, a plain folder's weights are not the base either.
    """
    is_quantized = source.is_quantized or source.architecture.quantization
    return not is_quantized and source.has_plain_names and not (source.folder / _TIKTOKEN).is_file()


def _replace_own_code(folder: Path) -> None:
    """Make the folder use transformers' classes in place of its own code. Stop texts need the tokenizer."""
    load_tokenizer(folder).save_pretrained(folder)
    (folder / _TIKTOKEN).unlink()
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        fields = read_json(path)
        fields.pop("auto_map", None)
        if fields.get("model_type") in BORROWED:
            fields["model_type"] = BORROWED[fields["model_type"]]
        path.write_text(json.dumps(fields))


def _served_rank(adapter: Adapter) -> int | None:
    largest = max(size.rank for size in adapter.sizes.values())
    return next((rank for rank in _SERVED_RANKS if rank >= largest), None)


def reason_to_merge(adapter: Adapter, settings: VllmConfig) -> str | None:
    """Why servers need merged weights in place of the adapter, as far as that is known without asking one."""
    if settings.merge_lora:
        return "vllm.merge_lora is set"
    if adapter.model.quantization:
        return "model.quantize is set, and a server must sample from the dequantized base"
    if adapter.model.experts:
        return "the model has experts"
    if any(isinstance(each.mixer, Attention) and each.mixer.keys_as_values for each in adapter.model.kinds):
        return "vLLM would adapt the keys, and not the values that this model takes from them"
    return None if _served_rank(adapter) else f"vLLM takes ranks up to {_SERVED_RANKS[-1]}"


def find_executable(settings: VllmConfig) -> str:
    if path := shutil.which(settings.executable):
        return os.path.abspath(path)
    raise InputError(
        f"vllm.executable: {settings.executable} is not a program. Install the `vllm` extra for GPUs, or "
        "run scripts/install_vllm_cpu.sh for a CPU and set vllm.executable to the path that it prints"
    )


def assign_gpus(settings: VllmConfig, visible: int, trainer: int) -> list[tuple[int, ...]]:
    """The GPUs of each server, where the trainer's ranks on this node use the first `trainer` of `visible`."""
    if not visible:
        if settings.devices:
            raise InputError("vllm.devices lists GPUs, but there are none to use")
        return [()] * (settings.servers or 1)
    gpus = settings.devices or tuple(range(trainer) if settings.colocate and trainer else range(trainer, visible))
    if gpus and max(gpus) >= visible:
        raise InputError(f"vllm.devices lists GPU {max(gpus)}, but only {visible} are visible")
    if gpus and min(gpus) < trainer and not settings.colocate:
        raise InputError(f"vllm.devices lists GPU {min(gpus)}, which the trainer uses; set vllm.colocate=true to share")
    count = settings.servers or max(1, len(gpus) // settings.tensor)
    if count * settings.tensor > len(gpus):
        advice = "" if settings.colocate or not trainer else "; set vllm.colocate=true, or attach with vllm.urls"
        raise InputError(
            f"vLLM needs {count * settings.tensor} GPU(s) and can have {len(gpus)}: "
            f"{visible} are visible, and the trainer uses {trainer}{advice}"
        )
    return [gpus[index * settings.tensor : (index + 1) * settings.tensor] for index in range(count)]


def _with_float32_head(arguments: Sequence[str]) -> list[str]:
    """vLLM keeps only one --hf-overrides, so ours joins the user's, in whichever of its three forms that comes."""
    arguments = list(arguments)
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") == "--hf-overrides":
            end = index + (1 if equals else 2)
            text = value if equals else "".join(arguments[index + 1 : end])
            try:
                overrides = {"head_dtype": "float32"} | json.loads(text)
            except (ValueError, TypeError):
                raise InputError(f"vllm.extra_args: --hf-overrides takes a JSON object, not {text!r}") from None
            return [*arguments[:index], f"--hf-overrides={json.dumps(overrides)}", *arguments[end:]]
    return ["--hf-overrides.head_dtype=float32", *arguments]


def _runs_our_python(program: Path) -> bool:
    """Tell by the program's first line, or else its folder. Links are not followed, as environments share targets."""
    ours = Path(sys.executable).parent.resolve()
    first_line = ""
    with suppress(OSError), program.open("rb") as file:
        first_line = os.fsdecode(file.readline(4096)).strip()
    interpreter = Path(first_line.removeprefix("#!").strip())
    if first_line.startswith("#!") and interpreter.name.startswith("python"):
        return interpreter.parent.resolve() == ours
    return program.parent.resolve() == ours


def _without_our_python(environment: dict[str, str]) -> dict[str, str]:
    """Remove our Python's variables, and our packages' libraries such as torch's. The system's, such as CUDA, stay."""
    packages = Path(sysconfig.get_path("platlib")).resolve()
    kept = {name: value for name, value in environment.items() if name not in _PYTHON_VARIABLES}
    for name in kept.keys() & _LIBRARY_VARIABLES:
        paths = kept[name].split(os.pathsep)
        kept[name] = os.pathsep.join(path for path in paths if not Path(path).resolve().is_relative_to(packages))
    return kept


def _prepend(folder: Path, search_path: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), search_path]))


def can_reload_directly(settings: VllmConfig) -> bool:
    return os.environ.get(RELOAD_MODE) != "layerwise" and not any(map(_NOT_DIRECT.fullmatch, settings.extra_args))


def installed_release(settings: VllmConfig) -> tuple[int, ...] | None:
    """Return the release of `vllm.executable`, if it is on this machine and in an environment of the usual form."""
    if program := shutil.which(settings.executable):
        for path in Path(program).resolve().parent.parent.glob("lib*/python*/*-packages/vllm-*.dist-info"):
            return tuple(map(int, re.findall(r"\d+", path.name)[:2]))
    return None
