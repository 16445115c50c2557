"""W4AFP8 against SGLang's own unpacking."""

from unittest import mock

import torch

from shardload import open_checkpoint
from tests.engines.sglang import rig  # noqa: F401 - it must come before SGLang
from tests.support.checking import stored_tensors
from tests.support.releases import write_w4afp8


def test_w4afp8_decodes_as_sglang_unpacks_it(tmp_path):
    """SGLang turns the experts into unsigned codes, eight to a word, for GPU kernels that are not installed."""
    from sglang.srt.layers.quantization import humming
    from sglang.srt.layers.quantization.utils import unpack_cols

    write_w4afp8(tmp_path, bare=True)
    checkpoint, stored = open_checkpoint(tmp_path), stored_tensors(tmp_path)
    schema = humming._W4AFp8CheckpointWeightSchema()
    absent = dict.fromkeys(("_lazy_import_humming", "HummingWeightSchema", "DataType"), mock.DEFAULT)
    experts = [name for name, tensor in stored.items() if tensor.dtype == torch.int8]
    assert len(experts) == 24
    for name in experts:
        ours = checkpoint.read(name, dtype=torch.float32)
        parts = {"weight": stored[name], "weight_scale_inv": stored[f"{name}_scale_inv"]}
        with mock.patch.multiple(humming, **absent):
            _, theirs = schema.convert_humming(parts, [ours.shape[0]], [ours.shape[1]], torch.float32)
        codes = unpack_cols(theirs["weight"], 4, *ours.shape) - 8
        assert torch.equal(ours, codes * theirs["weight_scale"].repeat_interleave(schema.group_size, 1))
