"""Telling a model's own files from the other safetensors files in a folder that has no index."""

import re
from collections.abc import Collection, Mapping

from shardload.errors import listing, warn
from shardload.families.names import TOWER_WORDS
from shardload.storage.folder import is_usual_file
from shardload.storage.header import StoredTensor

Headers = Mapping[str, dict[str, StoredTensor]]
"""The tensors of each file."""

_TRAINING_STATE = re.compile(r"exp_avg|momentum|optim|(^|\.)(state|param_groups|ema)\.")
_SAVED_APART = re.compile(rf"^(lm_head|mtp)\.|{TOWER_WORDS}")
"""Modules that releases keep in a file of their own."""


def without_extra_files(source: str, headers: Headers) -> Headers:
    """Beside model*.safetensors, leave out a file that has none of the model's names."""
    others = [file for file in headers if not is_usual_file(file)]
    if not others or len(others) == len(headers):
        return headers
    model_names = {name for file in headers if file not in others for name in headers[file]}
    extra = [file for file in others if not _has_names_like(model_names, headers[file])]
    if extra:
        warn(f"{source}: {listing(extra)} is no part of the model, so it is left out. To read it, give its own path.")
    return {file: tensors for file, tensors in headers.items() if file not in extra}


def _has_names_like(model_names: set[str], names: Collection[str]) -> bool:
    roots = {name.partition(".")[0] for name in model_names}
    for name in names:
        if _TRAINING_STATE.search(name) or name.rpartition(".")[0] in model_names:
            continue
        if name.partition(".")[0] in roots or _SAVED_APART.search(name):
            return True
    return False
