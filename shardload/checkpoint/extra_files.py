"""Telling a model's own files from the other safetensors files in a folder that has no index."""

import re
from collections.abc import Collection, Mapping

from shardload.errors import listing, warn
from shardload.families.names import TOWER_WORDS
from shardload.storage.folder import is_usual_file
from shardload.storage.table import TensorTable

Headers = Mapping[str, TensorTable]
"""The tensors of each file."""

_OTHER_STATE = re.compile(r"exp_avg|momentum|optim|(^|\.)(state|param_groups|ema|lora_[AB])\.")
_SAVED_APART = re.compile(rf"^(lm_head|mtp)\.|{TOWER_WORDS}")
"""Modules that releases keep in a file of their own."""
_WEIGHTS_LEAF = re.compile(r"[._](q?weight|bias|scales?|q?zeros?|g_idx)\w*$")
_MAIN_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_VARIANT = re.compile(r"model\.\w+(-\d+-of-\d+)?\.safetensors")
"""`save_pretrained` gives such names to a second copy, such as one in another dtype."""


def without_extra_files(source: str, headers: Headers) -> Headers:
    """Beside model*.safetensors, leave out a variant, and a file that has none of the model's names."""
    main = list(filter(_MAIN_FILE.fullmatch, headers)) or list(filter(is_usual_file, headers))
    if len(main) in (0, len(headers)):
        return headers
    model_names = {name for file in main for name in headers[file]}
    extra = []
    for file, tensors in headers.items():
        is_variant = _VARIANT.fullmatch(file) and model_names.issuperset(tensors)
        if file not in main and (is_variant or not _has_names_like(model_names, tensors)):
            extra.append(file)
    if extra:
        warn(f"{source}: {listing(extra)} is no part of the model, so it is left out. To read it, give its own path.")
    return {file: tensors for file, tensors in headers.items() if file not in extra}


def _has_names_like(model_names: set[str], names: Collection[str]) -> bool:
    roots = {name.partition(".")[0] for name in model_names}
    patterns = set(map(_without_numbers, model_names))
    for name in names:
        if _OTHER_STATE.search(name) or name.rpartition(".")[0] in model_names:
            continue
        is_in_model = name.partition(".")[0] in roots or _SAVED_APART.search(name)
        if _without_numbers(name) in patterns or (is_in_model and _WEIGHTS_LEAF.search(name)):
            return True
    return False


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
