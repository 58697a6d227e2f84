"""`model.rope_scaling`: open a model as if its config.json had these fields, as a model card may advise."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError, writing
from megatron_grpo.models.families import find_family, load_config
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.storage.files import read_json

_KEY = "model.rope_scaling"
_FIELDS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)


def with_rope_scaling(source: ModelSource, scaling: Mapping[str, Any]) -> ModelSource:
    """Return the model in a folder of links with another config.json, which lasts as long as this process.

    So servers, `verify` and exports all get the same positions, and a resume with others is refused.
    """
    if not scaling:
        return source
    fields = _scaled_config(source.folder, scaling)
    if fields == read_json(source.folder / "config.json"):
        return source
    folder = Path(tempfile.mkdtemp(prefix=f"megatron-grpo-{_KEY}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with writing(folder):
        for path in source.folder.iterdir():
            if path.name != "config.json":
                (folder / path.name).symlink_to(path.absolute())
        (folder / "config.json").write_text(json.dumps(fields, indent=2))
    try:
        model = find_family(fields["model_type"])(load_config(folder))
        return replace(source, folder=folder, linked_to=source.home, architecture=model)
    except Exception as error:  # transformers rejects fields with exceptions of many types
        raise InputError(f"{_KEY}: {error}") from error


def _scaled_config(folder: Path, scaling: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in scaling if name not in _FIELDS]:
        raise InputError(f"{_KEY} has no field {unknown[0]!r}; it takes {', '.join(_FIELDS)}")
    config = load_config(folder).get_text_config()
    parameters = config.rope_parameters or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        raise InputError(f"{_KEY}: this model has a rope for each type of layer; change them in its config.json")
    parameters = {name: value for name, value in parameters.items() if name != "type"} | dict(scaling)
    if parameters.get("rope_type") != "yarn":
        raise InputError(f"{_KEY} needs rope_type: yarn, which is the one that lengthens the context")
    if (
        isinstance(factor := parameters.get("factor"), bool)
        or not isinstance(factor, int | float)
        or not 1 <= factor < 1e6
    ):
        raise InputError(f"{_KEY} needs a factor of 1 or more, not {factor!r}")
    fields = read_json(folder / "config.json")
    text = fields.get("text_config") or fields
    original = parameters.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    if type(original) is not int or original < 1:
        raise InputError(f"{_KEY}: original_max_position_embeddings must be a whole number, not {original!r}")
    text.pop("rope_scaling", None)
    text["max_position_embeddings"] = int(factor * original)  # transformers warns of any other
    text |= {"rope_parameters": parameters} | ({"rope_theta": parameters["rope_theta"]} if "rope_theta" in text else {})
    return fields
