"""Telling vLLM which form of a checkpoint it is about to be shown, and taking that back if it cannot run it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization import get_quantization_config

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.engines.cache_scales import with_cache_scales
from shardload.engines.forms import STORED, Presentation
from shardload.engines.schemes import EngineCuts
from shardload.engines.vllm.config import set_quantization
from shardload.engines.vllm.hooks import KV_CACHE
from shardload.families.names import Kind
from shardload.formats.encoding import ROWS, WHOLE, Role


def cuts_of(parallel: Any, tp: int) -> EngineCuts:
    """Without expert parallelism, vLLM cuts each expert among the data- and context-parallel ranks too."""
    experts = tp * parallel.data_parallel_size * parallel.prefill_context_parallel_size
    return EngineCuts(tp, 1 if parallel.enable_expert_parallel else experts)


def reorders_correctly(weight: Weight) -> bool:
    """vLLM moves the rows of `weight`, `weight_packed` and `weight_scale`, as if each had one for each output."""
    encoding = weight.encoding
    has_rows = not encoding.transposed and encoding.codes.packed_axis != ROWS and encoding.cell[ROWS] in (1, WHOLE)
    return has_rows and encoding.field(Role.ZERO) is None


def for_kv_cache(presentation: Presentation, checkpoint: Checkpoint, model_config: Any) -> Presentation:
    """Add the checkpoint's scales for the KV cache, if the user asked for the dtype that they are made for."""
    if getattr(model_config.hf_config, KV_CACHE, None) not in ("fp8", "fp8_e4m3"):
        return presentation
    heads = model_config.model_arch_config.total_num_attention_heads
    return with_cache_scales(presentation, checkpoint, heads, model_config.get_total_num_kv_heads())


@contextmanager
def expecting(presentation: Presentation, vllm_config: Any, model_config: Any) -> Iterator[None]:
    """Make vLLM's configs describe a form. If the block fails, undo that, and forget the layers that it built."""
    compilation, before = vllm_config.compilation_config, vllm_config.quant_config
    layers, moe_layers = dict(compilation.static_forward_context), list(compilation.static_all_moe_layers)
    cache_dtype, is_draft = vllm_config.cache_config.cache_dtype, model_config.runner_type == "draft"
    if presentation.form != STORED:
        settings = presentation.settings
        # Like the activations, a KV cache that only the checkpoint asked to quantize now has 16 bits.
        if not is_draft and getattr(model_config.hf_config, KV_CACHE, "auto") == "auto":
            vllm_config.cache_config.cache_dtype = cache_dtype = "auto"
        set_quantization(model_config.hf_config, copy.deepcopy(settings))
        model_config.model_arch_config.quantization_config = settings
        if settings is None:
            model_config.quantization = vllm_config.quant_config = None
        else:
            model_config.quantization = method = settings["quant_method"]
            vllm_config.quant_config = get_quantization_config(method).from_config(copy.deepcopy(settings))
    elif is_draft:  # the target may have been given another form
        vllm_config.quant_config = VllmConfig.get_quantization_config(model_config, vllm_config.load_config)
    try:
        yield
    except Exception:
        compilation.static_forward_context.clear()
        compilation.static_forward_context.update(layers)
        compilation.static_all_moe_layers[:] = moe_layers
        vllm_config.cache_config.cache_dtype = cache_dtype
        raise
    finally:
        if is_draft:
            vllm_config.quant_config = before


def tell_what_headers_say(checkpoint: Checkpoint, quant_config: Any, model_config: Any) -> None:
    """vLLM reads some facts from the headers beside the config. Supply them for weights that lie elsewhere."""
    weights = checkpoint.weights.values()
    for setting, quantized in (("modules_in_block_to_quantize", True), ("modules_to_not_convert", False)):
        if getattr(quant_config, setting, None) == []:
            names = (weight.name for weight in weights if weight.encoding.quantized == quantized)
            setattr(quant_config, setting, [name.removesuffix(".weight") for name in names if name.endswith(".weight")])
    config = model_config.hf_config
    if getattr(config, "tie_word_embeddings", False) and any(weight.role.kind is Kind.HEAD for weight in weights):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model_config.word_embeddings_untied_by_checkpoint = True
