"""Models to export, the forms to export them in, and the warnings that an export gives."""

import warnings

import torch

from shardload import export_checkpoint
from tests.support.making import edited_json, edited_tensors
from tests.support.models import TOKENS

FORMS = {
    "w4a16": ("w4a16", {}),
    "w3a16": ("w3a16", {"group_size": 32}),
    "zero points": ("w8a16", {"group_size": 32, "symmetric": False}),
    **{name: (name, {}) for name in ("fp8_dynamic", "fp8_block", "nvfp4", "mxfp4", "mxfp8")},
}


def warnings_of(source, destination, form, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        export_checkpoint(source, destination, form, **options)
    return " ".join(str(warning.message) for warning in caught)


def built(kind, auto="AutoModelForCausalLM", **config):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    return model


@torch.no_grad()
def static_release(model, folder):
    """Export a model in FP8, with static scales for its projections' inputs, and in an MoE for the KV cache.

    Those of the linear modules are calibrated on TOKENS.
    """
    peaks = {}
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max()}))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    model(TOKENS)
    for hook in hooks:
        hook.remove()
    export_checkpoint(model, folder, "fp8_dynamic")
    return add_static_scales(folder, peaks, with_cache="moe" in model.config.model_type)


def add_static_scales(folder, peaks, with_cache):
    """Make an `fp8_dynamic` export static. `peaks` has the largest inputs of some modules."""
    with edited_tensors(folder) as tensors:
        for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
            tensors[f"{module}.input_scale"] = peaks.get(module, torch.tensor(8.0)).bfloat16()[None] / 448
            if with_cache and module.endswith(("k_proj", "v_proj")):
                tensors[module.replace("_proj", "_scale")] = torch.tensor([0.02]).bfloat16()
    with edited_json(folder / "config.json") as config:
        static = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = static
        config["quantization_config"]["kv_cache_scheme"] = static if with_cache else None
    return folder
