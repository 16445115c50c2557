"""Telling which settings of a quantization_config are harmless, which are unknown, and which must be refused."""

import difflib
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from shardload.allow import refuse
from shardload.errors import CheckpointError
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
    wandb_\w+ enable_torch_compile
"""
# A setting with one of these words may change what the stored bits mean, unless it also has one of the next.
_LAYOUT_WORD = re.compile(
    r"(q|re|pre|un|act|bit)?(scal(e[sd]?|ing)|zero(s|points?)?|zp|pack(ed|ing)?|order(ed|ing)?|layouts?|format|fmt"
    r"|offsets?|codebooks?|(interleav|transpos|permut|swizzl|shuffl)\w*)"
)
_OTHER_SUBJECTS = {"activation", "activations", "kv", "lr", "loss", "log", "logging"}
_ROTATION = re.compile("rotat|hadamard|spinquant|quarot")
_ONLINE_ROTATIONS = ("online_r1_rotation", "online_config", "r3", "r4")
AT_INFERENCE = "must run at inference, so that the weights alone would give a wrong model"


def refuse_rotations(settings: Mapping[str, Any]) -> None:
    """Refuse a rotation, unless its own settings say that all of it is folded into the weights."""
    meta = settings.get("meta")
    stated = list(settings.items())
    if isinstance(meta, dict):
        stated += meta.items()
    for key, value in stated:
        if not _ROTATION.search(key):
            continue
        rotations = value if isinstance(value, list) else [value]
        for rotation in rotations:
            if _is_set(rotation) and not (isinstance(rotation, dict) and "r1" in rotation and is_folded(rotation)):
                raise unsupported(f"the rotation that `{key}: {value!r:.80}` states", AT_INFERENCE)


def is_folded(rotation: Mapping[str, Any]) -> bool:
    return not any(map(rotation.get, _ONLINE_ROTATIONS))


class UnknownSetting(NamedTuple):
    path: str
    suspicion: str
    """Why it may change the weights' values, or nothing."""


def unknown_settings(method: QuantizationMethod) -> list[UnknownSetting]:
    """Return the settings that the method does not read, and that are not known to be harmless."""
    found: dict[str, UnknownSetting] = {}
    for where, section, known in method.sections():
        quiet = _quiet_keys(known, is_top=not where)
        if not isinstance(section, dict):
            continue
        for key, value in section.items():
            is_label = value == "gptq_v2" and not re.fullmatch(known, key)
            if is_label or (_is_set(value) and not quiet.fullmatch(key)):
                suspicion = "Its value is one of GPTQ's labels" if is_label else suspicion_of(key, known)
                found[where + key] = UnknownSetting(where + key, suspicion)
    return list(found.values())


def is_unknown(key: str, known: str) -> bool:
    return not _quiet_keys(known, is_top=True).fullmatch(key)


def refuse_setting(setting: UnknownSetting) -> None:
    fault = (
        f"The quantization config has the setting {setting.path:.200}, which shardload does not know. "
        f"{setting.suspicion}, so the weights may be wrong without it. Correct it, or remove it if it changes no value."
    )
    refuse("unknown_settings", CheckpointError(fault))


@lru_cache(maxsize=1024)
def suspicion_of(key: str, known: str) -> str:
    """Return why a key that the pattern `known` does not match may bear on the values, or nothing."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    spelling = "_".join(words)
    likeness = 0.74 if len(spelling) <= 4 else 0.8  # a short key may have one wrong letter too
    near = difflib.get_close_matches(spelling, filter(str.isidentifier, known.split("|")), 1, likeness)
    if near:
        return f"It may be a misspelling of {near[0]}"
    if any(map(_LAYOUT_WORD.fullmatch, words)) and _OTHER_SUBJECTS.isdisjoint(words):
        return "It speaks of how the weights are stored"
    return ""


@cache
def _quiet_keys(known: str, is_top: bool) -> re.Pattern[str]:
    """A config may have a section for each module. Rotations at the top are `refuse_rotations`' to judge."""
    return re.compile("|".join([*_HARMLESS.split(), known, rf"\w*({_ROTATION.pattern})\w*" if is_top else ""]))


def _is_set(value: object) -> bool:
    return bool(value) and value != "none"
