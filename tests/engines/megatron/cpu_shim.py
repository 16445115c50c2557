"""Importing this lets megatron-core run on a CPU with gloo. It changes no layout, sharding or checkpoint code."""

import contextlib
import importlib.util
import os
import queue
import sys
import typing
import warnings
from pathlib import Path
from unittest import mock

RELEASE = os.environ.get("MEGATRON_RELEASE", "0.21.0")
HAS_TRITON = importlib.util.find_spec("triton") is not None  # vLLM's environment lacks it
_FOLDER = Path(__file__).parents[3] / ".venv" / "megatron" / RELEASE
assert _FOLDER.exists(), "Run tests/engines/megatron/setup.sh first."
sys.path.append(str(_FOLDER))
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its small fused functions

# ruff: noqa: E402
import torch
import torch.distributed as dist


class Stream:
    """Stands in for CUDA's streams and events. On a CPU there is nothing to wait for."""

    def __getattr__(self, name):
        return lambda *args, **options: self


def _all_to_all_single(*args, _send=dist.all_to_all_single, **options):
    """Megatron turns split sizes into lists only on their way from a GPU."""
    return _send(*args, **{key: value.tolist() if torch.is_tensor(value) else value for key, value in options.items()})


torch.cuda.current_device = lambda: "cpu"  # Megatron uses the result as `device=`
torch.cuda.synchronize = lambda *args, **options: None
torch.cuda.Stream = torch.cuda.current_stream = Stream
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.stream = contextlib.nullcontext
torch.Tensor.cuda = lambda self, *args, **options: self  # for a head that is tied across stages
dist.all_to_all_single = _all_to_all_single
if not hasattr(typing, "override"):  # releases after 0.16 are for Python 3.12
    typing.override = lambda method: method
    warnings.warn = lambda *args, _warn=warnings.warn, skip_file_prefixes=(), **options: _warn(*args, **options)
if not HAS_TRITON:  # 0.21 imports these kernels, and does not call them here
    for _name in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
        sys.modules[f"megatron.core.{_name}"] = mock.MagicMock()

with warnings.catch_warnings(action="ignore"):  # about each library that it misses
    from megatron.core.fusions import fused_softmax
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils


def _make_attention(self, *args, _make=DotProductAttention.__init__, k_channels=None, v_channels=None, **options):
    """Latent attention passes two head sizes, which only Transformer Engine's attention takes."""
    _make(self, *args, **options)
    if v_channels:
        self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels


def _outside_window(queries, keys, window):
    """Megatron makes this mask on a GPU."""
    return ~torch.ones(queries, keys, dtype=torch.bool).triu(-window[0]).tril(window[1])


fused_softmax.get_sliding_window_causal_mask = _outside_window
DotProductAttention.__init__ = _make_attention
RotaryEmbedding._get_cached_emb = lambda self, length, offset, *args: self._get_emb_and_scale(length, offset)  # 0.21
CudaRNGStatesTracker.fork = lambda *args, **options: contextlib.nullcontext()  # only dropout needs it
moe_utils.te_general_gemm = None  # 0.16 leaves it undefined without Transformer Engine
multi_latent_attention.QuantizedTensor = Stream  # 0.21 needs some class here
multi_latent_attention.TELinear = type("TELinear", (), {})  # and 0.16 here
if RELEASE == "0.16.1":
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()  # or it starts a new Python to hold one
