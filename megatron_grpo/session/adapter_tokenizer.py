"""An adapter's own tokenizer, chat template and EOS, laid over those of its base model."""

import atexit
import filecmp
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from megatron_grpo.chat.tokenizer import load_tokenizer, read_stop_ids
from megatron_grpo.errors import InputError, writing
from megatron_grpo.models import ModelSource
from megatron_grpo.models.storage.files import (
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TOKENIZER_PARTS,
    description_files,
    files_like,
    read_json,
)


def with_adapters_tokenizer(source: ModelSource) -> ModelSource:
    """Its `description` is then a folder of links, which lasts as long as this process."""
    adapter = source.adapter
    if not (adapter and adapter.folder):
        return source
    base = {name: source.folder / name for name in description_files(source.folder)}
    files = dict(base)
    for part in TOKENIZER_PARTS:
        if (own := files_like(adapter.folder, part)) or (
            part is TEMPLATE_FILES and _has_inline_template(adapter.folder)
        ):
            replaced = files_like(source.folder, part)  # one that stayed could override the adapter's
            files = {name: path for name, path in files.items() if name not in replaced}
            files |= {name: adapter.folder / name for name in own}
    if files.keys() == base.keys() and all(filecmp.cmp(files[name], base[name], shallow=False) for name in base):
        return source
    folder = Path(tempfile.mkdtemp(prefix="megatron-grpo-lora.path-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with writing(folder):
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(path.absolute())
        try:
            _declare_eos(folder, source.architecture.vocab_size)
        except InputError as error:
            raise InputError(f"lora.path: {str(error).replace(str(folder), str(adapter.folder))}") from None
    return replace(source, described_in=folder)


def _has_inline_template(folder: Path) -> bool:
    """Transformers 4 saved the chat template inside tokenizer_config.json."""
    return (path := folder / "tokenizer_config.json").is_file() and bool(read_json(path).get("chat_template"))


def _declare_eos(folder: Path, vocab_size: int) -> None:
    """Add the tokenizer's EOS to generation_config.json, by which transformers ends an exported model's replies."""
    tokenizer = load_tokenizer(folder)
    if (eos := tokenizer.eos_token_id) is None:
        return
    if eos >= vocab_size:
        raise InputError(f"its EOS, {tokenizer.eos_token}, has id {eos}, but the model has {vocab_size:,} embeddings")
    fields = read_json(path) if (path := folder / GENERATION_CONFIG).exists() else {}
    stated = fields.get("eos_token_id")
    if eos not in (stated if isinstance(stated, list) else [stated]):
        fields["eos_token_id"] = [eos, *sorted(read_stop_ids(folder, tokenizer) - {eos})]
        path.unlink(missing_ok=True)
        path.write_text(json.dumps(fields, indent=2))
