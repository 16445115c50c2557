"""Models to export, the forms to export them in, and the warnings that an export gives."""

import warnings

import torch

from shardload import export_checkpoint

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
