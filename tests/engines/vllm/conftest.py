from importlib.metadata import version

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "both_releases: tests/engines.sh runs it on the older vLLM too")


def pytest_report_header():
    return f"vLLM {version('vllm')}"


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    from tests.engines.vllm.following import Training

    return Training(tmp_path_factory.mktemp("training"))
