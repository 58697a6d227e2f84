"""Which model an adapter was trained on, and which adapters a model has merged in. It is stored with their files."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.models.lora.adapter import Adapter, Read
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, ADAPTER_LINEAGE, MERGED_KEY, read_json, weight_files
from megatron_grpo.models.storage.fingerprints import adapter_identity, digest_files, weights_identity


class Lineage(NamedTuple):
    base: str  # the identity of the weights that the adapter was trained on
    origin: str  # the same for an adapter and all that are trained from it
    quantize: str = "none"  # the `model.quantize` of those weights

    @classmethod
    def of(cls, source: ModelSource) -> "Lineage":
        """Return the lineage of the adapter that a run trains on `source`."""
        assert source.adapter
        base, adapter = weights_identity(source), source.adapter
        origin = (
            _origin(adapter) if adapter.folder else cls.of_new(base, adapter_identity(adapter), adapter.seed).origin
        )
        return cls(base, origin, source.quantize)

    @classmethod
    def of_new(cls, base: str, sizes: str, seed: int) -> "Lineage":
        return cls(base, hashlib.sha256(f"{base} {sizes} {seed}".encode()).hexdigest()[:32])

    def write(self, adapter_folder: Path) -> None:
        (adapter_folder / ADAPTER_LINEAGE).write_text(json.dumps(self._asdict(), indent=2))


def mark_merged(model_folder: Path, origin: str, adapter: Adapter, read: Read) -> None:
    """Note the adapter in config.json. The digest of its values finds a copy that another tool has saved."""
    config = read_json(path := model_folder / "config.json")
    config[MERGED_KEY] = [*config.get(MERGED_KEY, ()), origin, _digest_values(adapter, read)]
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def is_merged_into(model_folder: Path, adapter: Adapter) -> bool:
    """Whether the model has this adapter, which is from a folder, merged in at any step of its training."""
    marks = read_json(model_folder / "config.json").get(MERGED_KEY)
    return bool(marks and (_origin(adapter) in marks or _digest_values(adapter, adapter.initial) in marks))


def other_base(source: ModelSource, name: str) -> str | None:
    """A warning, if the adapter at `lora.path` is for another model than `source`, which the config calls `name`."""
    assert source.adapter
    assert source.adapter.folder
    named = str(read_json(source.adapter.folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    theirs = _recorded(source.adapter).get("base")
    if not theirs and named and Path(named).is_dir():
        with suppress(InputError, OSError):
            theirs = digest_files(weight_files(Path(named)))
    if theirs and source.has_weights:
        is_other = theirs != weights_identity(source)
    else:
        is_other = bool(named) and not _are_one_model(named, name)
    if not is_other:
        return _other_rounding(source)
    cause = f"other weights than {name} now has" if named == name else f"{named}, and model.path is {name}"
    return f"lora.path: the adapter was trained on {cause}. Its shapes fit, but on another model it may only do harm"


def _other_rounding(source: ModelSource) -> str | None:
    """`stored` gives the values that `none` does, and only `nf4` others. Another tool's adapter does not tell."""
    assert source.adapter
    recorded = _recorded(source.adapter)
    theirs = recorded.get("quantize", "none")
    if not recorded or (theirs == "nf4") == (source.quantize == "nf4"):
        return None
    return (
        f"lora.path: the adapter was trained with model.quantize={theirs}, so with {source.quantize} it starts from "
        "somewhat other logits"
    )


def _are_one_model(*names: str) -> bool:
    """Whether two names mean one model. A folder counts as the hub's model that it is named for."""
    one, other = (re.sub(r".*/models--(.+?)--([^/]+)/snapshots/.*", r"\1/\2", name).rstrip("/") for name in names)
    return one == other or (Path(one).is_absolute() != Path(other).is_absolute() and Path(one).name == Path(other).name)


def _origin(adapter: Adapter) -> str:
    return str(_recorded(adapter).get("origin") or adapter_identity(adapter))


def _recorded(adapter: Adapter) -> dict[str, str]:
    path = adapter.folder and adapter.folder / ADAPTER_LINEAGE
    return read_json(path) if path and path.is_file() else {}


def _digest_values(adapter: Adapter, read: Read) -> str:
    """Hash the values in bfloat16, so that the digest is the same for an adapter's master weights."""
    digest = hashlib.sha256()
    for name in adapter.shapes:
        digest.update(read(name).bfloat16().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
