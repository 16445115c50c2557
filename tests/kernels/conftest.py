import pytest

from shardload.kernels import native
from tests.rigs import emulated_avx512


@pytest.fixture(scope="session")
def emulated_decoder(tmp_path_factory):
    if not emulated_avx512.has_simde():
        pytest.skip("this CPU has no AVX-512, and SIMDe is not installed to emulate it")
    return emulated_avx512.load(emulated_avx512.build(tmp_path_factory.mktemp("avx512")))


@pytest.fixture(autouse=True)
def _emulate_avx512(request, monkeypatch):
    """In this folder, the `kernel` fixture finds AVX-512 on any CPU that has AVX2."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if parameters.get("kernel") == native.AVX512 and native.available_kernels()[0] == native.AVX2:
        monkeypatch.setattr(native, "_native", request.getfixturevalue("emulated_decoder"))
