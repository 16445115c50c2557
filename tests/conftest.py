import os
import re
from importlib.metadata import version

import pytest
import torch

from shardload.kernels import _native
from shardload.versions import release_of
from tests.support.making import copy_of, write_moe

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # the workers of pytest-xdist already fill the cores

# The tests that need a newer transformers than the oldest that is admitted: a pattern for their ids, the version, why.
NEED_NEWER = [
    (r"(exports_as_the_same_model|dense_models_logits)\[ct-glm_moe_dsa", "5.18", "older ones reject this config"),
    ("conversions_that_are_no_views", "5.22", "an older PermuteForRope cannot rename a weight"),
    ("transformers_loads_a_quantized_export", "5.23", "older ones keep the scales after dequantizing"),
    ("modules_that_a_model_keeps_in_float32", "5.24", "older ones do not keep this router in float32"),
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    installed = release_of(version("transformers"))
    for pattern, oldest, why in NEED_NEWER:
        for item in items:
            if installed < release_of(oldest) and re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=f"needs transformers {oldest}: {why}"))


@pytest.fixture(params=["native-avx2", "native-portable", "torch"])
def kernel(request, monkeypatch):
    if request.param == "native-avx2" and not _native.HAS_AVX2:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("SHARDLOAD_KERNEL", request.param)
    return request.param


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A 3-bit Qwen3-MoE that no test may change."""
    return write_moe(tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="session")
def demo_moe(tmp_path_factory):
    """The README's model, with its tokenizer."""
    from make_tiny_moe import write_tiny_moe

    folder = tmp_path_factory.mktemp("demo") / "build" / "tiny-w3a16"
    write_tiny_moe(folder)
    return folder


@pytest.fixture
def own_moe(moe, tmp_path):
    """A copy of it to damage."""
    return copy_of(moe, tmp_path)
