"""`--config-format shardload`. It lets the loader choose a form, and keeps vLLM from refusing the stored one first.

The choice is the workers', since only they know the device's kernels and how the ranks cut the model.
"""

import copy
from typing import Any

import torch
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    get_quantization_config,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.config import HFConfigParser, MistralConfigParser
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from shardload.engines.vllm.hooks import FORM, NAME
from shardload.errors import LayoutError
from shardload.formats.registry import quantization_config
from shardload.storage.folder import CONFIG, GPTQ_AWQ_CONFIGS, MODELOPT_CONFIG, PARAMS

_KEYS = ("quantization_config", "compression_config")


class ShardloadParser(HFConfigParser):  # type: ignore[misc]
    def parse(
        self, model: Any, trust_remote_code: bool, revision: str | None = None, **options: Any
    ) -> tuple[Any, Any]:
        is_native = not file_or_path_exists(model, CONFIG, revision) and file_or_path_exists(model, PARAMS, revision)
        parse = MistralConfigParser().parse if is_native else super().parse
        document, config = parse(model, trust_remote_code, revision, **options)
        setattr(config, FORM, "")
        settings = quantization_config(document)
        if not settings and file_or_path_exists(model, MODELOPT_CONFIG, revision):
            settings = get_hf_file_to_dict(MODELOPT_CONFIG, model, revision)
        if settings:
            refusal = _refusal(settings, config)
        else:
            beside = (name for name in GPTQ_AWQ_CONFIGS if file_or_path_exists(model, name, revision))
            refusal = next((f"only {name} describes it" for name in beside), None)
        if refusal:
            # vLLM would replace an absent quantization_config with hf_quant_config.json.
            document["quantization_config"] = {"quant_method": NAME, "refusal": refusal}
            set_quantization(config, document["quantization_config"])
        return document, config


@register_quantization_config(NAME)
class Undecided(QuantizationConfig):  # type: ignore[misc]
    """Stands for a format that vLLM refuses, until shardload's loader has chosen another."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Undecided":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        raise LayoutError("This checkpoint needs --load-format shardload as well as --config-format shardload.")


def set_quantization(config: Any, settings: dict[str, Any] | None) -> None:
    """Make `settings` the only quantization_config of a transformers config."""
    for section in (config, config.get_text_config()):
        for key in _KEYS:
            vars(section).pop(key, None)
    if settings is not None:
        config.quantization_config = settings


def reason_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _method_name(stated: dict[str, Any], config: Any) -> Any:
    """Return the first of vLLM's methods that claims these settings, or else the one that they name."""
    name = stated["quant_method"]
    for method in map(get_quantization_config, QUANTIZATION_METHODS):
        if override := method.override_quantization_method(stated, None, hf_config=config):
            return override
    return name


def _refusal(settings: dict[str, Any], config: Any) -> str | None:
    """Return why vLLM would refuse these settings before it builds a model, or None."""
    config = copy.deepcopy(config)
    set_quantization(config, copy.deepcopy(settings))
    try:
        stated = ModelArchConfigConvertorBase(config, config.get_text_config()).get_quantization_config()
        name = _method_name(stated, config)
        current_platform.verify_quantization(name)
        least = get_quantization_config(name).from_config(stated).get_min_capability()
    except Exception as error:  # its methods refuse with errors of every kind
        return reason_of(error)
    capability = current_platform.get_device_capability()
    return f"{name} needs compute capability {least}" if capability and capability.to_int() < least else None
