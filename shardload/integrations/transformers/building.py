"""A checkpoint's transformers model, on the meta device."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import CheckpointError
from shardload.storage.directories import temporary_folder
from shardload.storage.folder import CONFIG
from shardload.versions import has_version, release_of, require

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")


def folder_of(checkpoint: Checkpoint) -> Path:
    """A local folder with the config, and with the other side files if this rank can get them."""
    if checkpoint.directory is not None and checkpoint.directory.has(CONFIG):
        return checkpoint.directory.side_folder()
    folder = temporary_folder(checkpoint)
    (folder / CONFIG).write_text(json.dumps(checkpoint.config, default=str))
    return folder


def build_on_meta(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Unquantized, in `dtype` but for the modules that the model keeps in float32."""
    require("transformers", "from_pretrained")
    require("accelerate", "from_pretrained")
    import transformers
    from accelerate import init_empty_weights
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    folder, stated = folder_of(checkpoint), checkpoint.config
    remote = [name for name in _AUTO_CLASSES if name in (stated.get("auto_map") or {})]
    if not (remote and trust_remote_code) and str(stated.get("model_type")) not in CONFIG_MAPPING:
        advice = "If you trust the code that comes with it, pass trust_remote_code=True" if remote else "Use load_into"
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model of type {stated.get('model_type')!r}, which "
            f"{checkpoint.source} is. {_upgrade_advice(stated)}{advice}."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        for section in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config", "distributed_config"):
                vars(section).pop(key, None)
        # Remote code seldom knows how to recompute its buffers, so those are built for real.
        with init_empty_weights(include_buffers=not (remote and trust_remote_code)):
            if remote and trust_remote_code:
                model = getattr(transformers, remote[0]).from_config(config, dtype=dtype, trust_remote_code=True)
            else:
                model = _model_class(config)._from_config(config, dtype=dtype)
        if model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build the model in {checkpoint.source}. {_upgrade_advice(stated)}"
            f"transformers {transformers.__version__} says: {error}"
        ) from error
    _keep_in_float32(model, dtype)
    stacks = (each for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3)
    # The default, torch's grouped matmul, takes only rows of a multiple of 16 bytes.
    if any(size * each.element_size() % 16 for each in stacks for size in each.shape[1:]):
        model.set_experts_implementation("eager")
    return model.eval()


def _upgrade_advice(config: dict[str, Any]) -> str:
    """Return a sentence that names the transformers that wrote a config, if that is newer than the one installed."""
    writer = ".".join(map(str, release_of(str(config.get("transformers_version")))[:3]))
    if has_version("transformers", writer):
        return ""
    return f"It was saved by transformers {writer}, and may need that version: pip install 'transformers>={writer}'. "


def _model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if named is not None and isinstance(config, named.config_class):
            return named
    mappings = (getattr(transformers, name)._model_mapping for name in _AUTO_CLASSES)
    return next(mapping[type(config)] for mapping in mappings if type(config) in mapping)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    patterns = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(pattern.search(name) for pattern in patterns):
            tensor.data = tensor.data.float()
