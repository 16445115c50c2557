"""Building a checkpoint's transformers model on the meta device."""

import copy
import difflib
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint, has_own_config
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.config import is_mistral_native
from shardload.models.keywords import ModelOptions
from shardload.models.private_names import MODEL_NAMES, require_names
from shardload.storage.directories import copy_file, temporary_folder
from shardload.storage.folder import CONFIG
from shardload.versions import has_version, release_of, require

LOADED_FROM = "_shardload_loaded_from"
"""The attribute in which a loaded model has the location of its folder, and that of its adapter if it has one."""
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")
_AS_STORED = ModelOptions()


def is_transformers_model(module: object) -> bool:
    """Return whether this is one of transformers' models, without importing transformers, which takes seconds."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def folder_of(checkpoint: Checkpoint, check: Callable[[], None] = lambda: None) -> Path:
    """Return a local folder with the config, and the other side files if this rank can get them.

    `check` may end a download by raising, as it does when another rank has failed.
    """
    directory = checkpoint.directory
    if directory is not None and directory.has(CONFIG) and has_own_config(checkpoint):
        return directory.side_folder(check)
    folder = temporary_folder(checkpoint)
    if directory is not None and not has_own_config(checkpoint):
        for file in directory.side_files(check):
            copy_file(file, folder, check)
    (folder / CONFIG).write_text(json.dumps(checkpoint.config, default=str))
    return folder


def build_on_meta(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    options: ModelOptions = _AS_STORED,
    check: Callable[[], None] = lambda: None,
) -> Any:
    """Return the model unquantized, in `dtype` except for the modules that it keeps in float32."""
    require("transformers", "from_pretrained")
    require("accelerate", "from_pretrained")
    import transformers
    from accelerate import init_empty_weights
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    require_names("transformers", transformers.PreTrainedModel, MODEL_NAMES)
    if is_mistral_native(checkpoint.config):
        raise CheckpointError(
            f"{checkpoint.source} is described by Mistral's params.json, from which transformers builds no model. Open "
            "the copy that has a config.json, pass such a `config`, or use load_shard."
        )
    folder = folder_of(checkpoint, check)
    stated = checkpoint.config
    remote = [name for name in _AUTO_CLASSES if name in (stated.get("auto_map") or {})]
    runs_remote_code = bool(remote) and options.trust_remote_code
    if not runs_remote_code and str(stated.get("model_type")) not in CONFIG_MAPPING:
        advice = "If you trust the code that comes with it, pass trust_remote_code=True" if remote else "Use load_into"
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model of type {stated.get('model_type')!r}, which "
            f"{checkpoint.source} is. {_upgrade_advice(stated)}{advice}."
        )
    try:
        config, arguments = _config(folder, options)
        model_class: Any = options.model_class or (getattr(transformers, remote[0]) if runs_remote_code else None)
        # Remote code seldom knows how to recompute its buffers, so those are built for real.
        with init_empty_weights(include_buffers=not runs_remote_code):
            if runs_remote_code and hasattr(model_class, "_model_mapping"):
                model = model_class.from_config(config, dtype=dtype, trust_remote_code=True, **arguments)
            else:
                model = _construct(model_class or _model_class(config), config, dtype, arguments)
        _set_generation_config(model, folder, options)
    except LayoutError:
        raise
    except Exception as error:
        given = f" with {listing(f'`{key}`' for key in options.overrides)}" if options.overrides else ""
        raise CheckpointError(
            f"transformers cannot build the model in {checkpoint.source}{given}. {_upgrade_advice(stated)}"
            f"transformers {transformers.__version__} says: {error}"
        ) from error
    _keep_in_float32(model, dtype)
    if _has_unaligned_experts(model) and not options.overrides.get("experts_implementation"):
        model.set_experts_implementation("eager")
    return model.eval()


def _config(folder: Path, options: ModelOptions) -> tuple[Any, dict[str, Any]]:
    """Return the config with the caller's settings, and those of them that it has no use for."""
    from transformers import AutoConfig

    rest = dict(options.overrides)
    implementations = {key: rest.pop(key) for key in ("attn_implementation", "experts_implementation") if key in rest}
    if hasattr(options.config, "to_dict"):
        config = copy.deepcopy(options.config)
        for key in [key for key in rest if hasattr(config, key)]:
            setattr(config, key, rest.pop(key))
    else:
        config, rest = AutoConfig.from_pretrained(
            options.config if isinstance(options.config, str | Path) else folder,
            trust_remote_code=options.trust_remote_code,
            return_unused_kwargs=True,
            **rest,
        )
    for key, value in implementations.items():
        setattr(config, f"_{key}", value)
    for section in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config", "distributed_config"):
            vars(section).pop(key, None)
    return config, {key: value for key, value in rest.items() if key in options.overrides}


def _construct(model_class: Any, config: Any, dtype: torch.dtype, arguments: dict[str, Any]) -> Any:
    from transformers.models.auto.auto_factory import _get_model_class

    if hasattr(model_class, "_model_mapping"):
        if type(config) not in model_class._model_mapping:
            raise LayoutError(f"`model_class` is {model_class.__name__}, which has no model for {config.model_type}.")
        model_class = _get_model_class(config, model_class._model_mapping)
    if model_class.config_class is type(config.get_text_config()):  # the language model of one that also has towers
        config = config.get_text_config()
    # Some model types borrow the class of another.
    if not isinstance(config, model_class.config_class) and model_class not in _usual_classes(config):
        raise LayoutError(f"`model_class` is {model_class.__name__}, but the model's type is {config.model_type}.")
    known = inspect.signature(model_class.__init__).parameters.keys() - {"kwargs"}
    if unknown := arguments.keys() - known:
        key = min(unknown)
        near = difflib.get_close_matches(key, [*vars(config), "attn_implementation", "device_map", "dtype"], 1)
        raise LayoutError(
            f"`{key}` is neither a keyword of from_pretrained nor a setting of {type(config).__name__}. "
            + (f"Did you mean `{near[0]}`?" if near else "Leave it out.")
        )
    config.dtype = dtype  # an older transformers would build the inner model in the stored dtype
    return model_class._from_config(config, dtype=dtype, **arguments)


def _set_generation_config(model: Any, folder: Path, options: ModelOptions) -> None:
    import transformers

    if options.generation_config is not None:
        model.generation_config = copy.deepcopy(options.generation_config)
    elif model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if model.can_generate():
        for key in vars(model.generation_config).keys() & options.overrides.keys():
            setattr(model.generation_config, key, options.overrides[key])


def _has_unaligned_experts(model: Any) -> bool:
    """transformers' default for experts, torch's grouped matmul, takes only rows of a multiple of 16 bytes."""
    stacks = (parameter for name, parameter in model.named_parameters() if ".experts." in name and parameter.ndim == 3)
    return any(size * stack.element_size() % 16 for stack in stacks for size in stack.shape[1:])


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
    return _usual_classes(config)[0]


def _usual_classes(config: Any) -> list[Any]:
    import transformers

    mappings = (getattr(transformers, name)._model_mapping for name in _AUTO_CLASSES)
    return [mapping[type(config)] for mapping in mappings if type(config) in mapping]


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    patterns = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(pattern.search(name) for pattern in patterns):
            tensor.data = tensor.data.float()
