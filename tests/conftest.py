import gc
import os
import re
from importlib import import_module
from importlib.metadata import version

import pytest
import torch

from shardload import LayoutError
from shardload.kernels import native
from shardload.versions import release_of
from tests.support.making import copy_of, write_moe

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # the workers of pytest-xdist already fill the cores

# The tests that need a newer library than the oldest that is admitted: a pattern for their ids, the version, why.
NEED_NEWER = {
    "torch": [
        ("mixed_precision_by_fsdp", "2.12", "an older fully_shard takes no integer parameters"),
        ("vocabulary_that_tp_does_not_divide|uneven_experts_on_three", "2.12", "older ones run no sharded model"),
    ],
    "transformers": [
        (r"reads_an_export_as_we_do\[qwen3_moe", "5.16.1", "older ones cannot stack quantized experts"),
        ("conversion_that_does_not_fit", "5.16.1", "older ones lack Interleave"),
        (r"(exports_as_the_same_model|dense_models_logits)\[ct-glm_moe_dsa", "5.18", "older ones reject this config"),
        ("conversions_that_are_no_views", "5.22", "an older PermuteForRope cannot rename a weight"),
        ("transformers_loads_a_quantized_export", "5.23", "older ones keep the scales after dequantizing"),
        ("modules_that_a_model_keeps_in_float32", "5.24", "older ones do not keep this router in float32"),
    ],
    "compressed-tensors": [
        ("cut_inside_a_group_names", "0.18", "older ones write a checkpoint whose packing a shard changes"),
        (r"(own_rounding|as_compressed_tensors_packs)\[(.*-)?[3567]-", "0.18", "older ones pack these bits otherwise"),
    ],
}
# Older versions run no sharded model. test_versions.py checks that refusal, and other tests that meet it are skipped.
SHARDED_MODELS_NEED = {"torch": "2.12", "transformers": "5.16.1"}


def is_older(library, oldest):
    return release_of(version(library)) < release_of(oldest)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for library, rows in NEED_NEWER.items():
        for pattern, oldest, why in rows:
            if not is_older(library, oldest):
                continue
            for item in items:
                if re.search(pattern, item.nodeid):
                    item.add_marker(pytest.mark.skip(reason=f"needs {library} {oldest}: {why}"))


def pytest_collection_finish():
    import_module("tests.support.frozen")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (LayoutError, AssertionError) as error:
        for library, oldest in SHARDED_MODELS_NEED.items():
            is_refusal = f"needs {library} {oldest} or later" in str(error) and is_older(library, oldest)
            if is_refusal and item.path.name != "test_versions.py":
                pytest.skip(f"a sharded model needs {library} {oldest}")
        raise


@pytest.fixture(params=["native-avx512", "native-avx2", "native-portable", "torch"])
def kernel(request, monkeypatch):
    if request.param in (native.AVX512, native.AVX2) and request.param not in native.available_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("SHARDLOAD_KERNEL", request.param)
    return request.param


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A 3-bit Qwen3-MoE that no test may change."""
    return write_moe(tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="session")
def demo_moe(tmp_path_factory):
    """The demo's model, with its tokenizer."""
    from make_tiny_moe import write_tiny_moe

    folder = tmp_path_factory.mktemp("demo") / "build" / "tiny-w3a16"
    write_tiny_moe(folder)
    return folder


@pytest.fixture
def own_moe(moe, tmp_path):
    """A copy of it to damage."""
    return copy_of(moe, tmp_path)
