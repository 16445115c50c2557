"""What SGLang would start on without an error under this loader, and then serve wrongly."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_model, get_parallel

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
