"""What SGLang would load or update without an error under this plugin, and then serve wrongly."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_disagg, get_exec, get_lora, get_memory, get_model, get_parallel

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.engines.loading import Options
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from shardload.engines.sglang.hooks import NAME
from shardload.errors import LayoutError
from shardload.formats.encoding import ROWS, WHOLE

_CALIBRATED = ("modelopt", "modelopt_fp8", "modelopt_mixed")


def check_settings(model_config: Any, load_config: Any, options: Options) -> None:
    """Refuse the flags that this loader would leave without effect."""
    method, modelopt = model_config.quantization, load_config.modelopt_config
    steps = (modelopt.quant, modelopt.checkpoint_restore_path, modelopt.checkpoint_save_path, modelopt.export_path)
    calibrates = (any(steps) or method in _CALIBRATED) and not model_config._is_already_quantized()
    if calibrates or method == "auto-round-int8":
        raise LayoutError(
            f"SGLang quantizes {model_config.model_path} with a loader of its own, which --load-format {NAME} would "
            "replace. Leave that flag out, or serve a checkpoint that is quantized already."
        )
    if options.source and get_model().model_checksum is not None:
        raise LayoutError("--model-checksum verifies only the files at --model-path. Leave out either it or `source`.")


def check_updatable(runner: Any) -> None:
    """Refuse the flags under which an update would be unsound. Every worker has the same."""
    moe, offload, memory, parallel = get_exec().moe, get_exec().offload, get_memory(), get_parallel()
    flags_by_reason = {
        "experts may move between their slots": {
            "--enable-eplb": moe.enable_eplb,
            "--elastic-ep-backend": moe.elastic_ep_backend,
        },
        "the model does not serve from the parameters that it loaded": {
            "--enable-lora": get_lora().enable_lora,
            "--cpu-offload-gb": offload.cpu_offload_gb > 0,
            "--offload-group-size": offload.offload_group_size > 0,
            "--ple-offload-embedding": offload.ple_offload_embedding,
            "--enable-paged-experts": moe.enable_paged_experts,
            "--kt-weight-path": moe.kt_weight_path,
            "--dwdp-size": parallel.dwdp_size > 1,
            "--quantization-param-path": get_model().quantization_param_path,
        },
        "what the old weights computed is also kept outside this server": {
            "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
            "--hicache-storage-backend": memory.hicache_storage_backend,
            "--enable-lmcache": memory.enable_lmcache,
            "--enable-flexkv": memory.enable_flexkv,
            "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
        },
        "the workers would not stop in the same step": {
            "--enable-dp-attention-local-control-broadcast": parallel.enable_dp_attention_local_control_broadcast
        },
    }
    for reason, flags in flags_by_reason.items():
        if flag := next((flag for flag, is_given in flags.items() if is_given), None):
            raise LayoutError(f"{NAME} cannot update SGLang under {flag}, since {reason}. Serve without that flag.")
    if rejection := runner.weight_updater.load_rejection("plugin_weight_update"):
        raise LayoutError(rejection)


def check_readable(checkpoint: Checkpoint, model: torch.nn.Module | None, model_config: Any) -> None:
    parallel = get_parallel()

    def reorders_correctly(weight: Weight) -> bool:
        """SGLang moves rows within each head, and only those of `weight`. So a head's rows must share their scales."""
        if not hasattr(model, "permute_qk_weight_for_rotary"):
            return True
        codes, *others = weight.encoding.fields
        heights = {field.cell[ROWS] for field in others} - {WHOLE}
        is_plain = codes.part == "weight" and codes.packed_axis is None and not weight.encoding.transposed
        return is_plain and all(height % model_config.head_dim == 0 for height in heights)

    if reason := misreading(checkpoint, EngineCuts(parallel.tp_size, parallel.moe_tp_size), reorders_correctly):
        raise LayoutError(
            f"SGLang cannot serve {checkpoint.source}: {reason}. Convert it with `shardload export`, and serve that."
        )
