"""Telling which settings of a quantization_config are harmless, which are unknown, and which must be refused."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from shardload.formats.method import QuantizationMethod, unsupported

# These say who wrote the checkpoint, how it was calibrated, what stayed dense, or how an engine should run it.
_HARMLESS = r"""
    quant_method quant_library method producer provider version \w+_version meta model_name_or_path
    model_file_base_name name_or_path _name_or_path is_quantized \w*dataset\w* \w*calib\w* tokenizer amp iters lr
    minmax_lr nsamples seqlen model_seqlen seed batch_size train_bs gradient_accumulate_steps enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage scale_dtype supported_types damp_\w+
    true_sequential static_groups mse act_group_aware hyb_act pad_token_id cache_block_outputs max_input_length
    offload_\w+ pack_impl device ignore ignored_layers ignored_modules exclude exclude_modules excluded_modules
    modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize to_quant_block_names
    quant_block_list lm_head module_name_preceding_first_block activation_scheme activation_scale_ub act_\w+
    input_activations output_activations attention_input_activations kv_cache_\w+ static_(kv|attention)_\w+ backend
    use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse dequantize
"""
_ROTATION = re.compile("rotat|hadamard|spinquant|quarot")
_ONLINE_ROTATIONS = ("online_r1_rotation", "online_config", "r3", "r4")
AT_INFERENCE = "must run at inference, so that the weights alone would give a wrong model"


def refuse_rotations(settings: Mapping[str, Any]) -> None:
    """Refuse a rotation, unless its own settings say that all of it is folded into the weights."""
    meta = settings.get("meta")
    for key, value in (*settings.items(), *(meta.items() if isinstance(meta, dict) else ())):
        for each in (value if isinstance(value, list) else [value]) if _ROTATION.search(key) else ():
            if _is_set(each) and not (isinstance(each, dict) and "r1" in each and is_folded(each)):
                raise unsupported(f"the rotation that `{key}: {value!r:.80}` states", AT_INFERENCE)


def is_folded(rotation: Mapping[str, Any]) -> bool:
    return not any(map(rotation.get, _ONLINE_ROTATIONS))


def unknown_settings(method: QuantizationMethod) -> list[str]:
    """Return the names of the settings that the method does not read, and that are not known to be harmless."""
    found: list[str] = []
    for where, section, known in method.sections():
        quiet = _quiet_keys(known, is_top=not where)
        keys = (key for key, value in section.items() if _is_set(value)) if isinstance(section, dict) else ()
        found += (f"{where}{key}" for key in keys if not quiet.fullmatch(key))
    return found


@cache
def _quiet_keys(known: str, is_top: bool) -> re.Pattern[str]:
    """A config may have a section for each module. Rotations at the top are `refuse_rotations`' to judge."""
    return re.compile("|".join([*_HARMLESS.split(), known, rf"\w*({_ROTATION.pattern})\w*" if is_top else ""]))


def _is_set(value: object) -> bool:
    return bool(value) and value != "none"
