"""A checkpoint's folder as it may turn up."""

import json

import torch
from safetensors.torch import save_file

from tests.support.making import edited_json, split_in_two


def linked_like_a_hub_cache(folder):
    snapshot = folder.with_name("snap shöt")
    snapshot.mkdir()
    for path in split_in_two(folder).iterdir():
        (snapshot / path.name).symlink_to(f"../{folder.name}/{path.name}")
    return snapshot


def saved_on_windows(folder):
    for path in split_in_two(folder).glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


def spelled_otherwise(folder):
    with edited_json(folder / "config.json") as config:
        config |= {"num_local_experts": config.pop("num_experts"), "torch_dtype": config.pop("dtype")}
        config["quantization_config"]["quant_method"] = "Compressed_Tensors"
        config["text_config"] = {key: config.pop(key) for key in list(config) if key != "quantization_config"}
    return folder


def with_stale_files(folder):
    save_file({"model.norm.weight": torch.zeros(128)}, split_in_two(folder) / "consolidated.safetensors")
    return folder
