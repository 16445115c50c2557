from importlib.metadata import version


def pytest_configure(config):
    config.addinivalue_line("markers", "both_releases: tests/engines.sh runs it on the older vLLM too")


def pytest_report_header():
    return f"vLLM {version('vllm')}"
