import pytest
import torch.distributed as dist

from tests.engines.megatron import rig


def pytest_configure(config):
    config.addinivalue_line("markers", "both_releases: tests/engines.sh runs it on the older megatron-core too")
    for module in ("megatron.*", "tests.engines.megatron.cpu_shim"):  # Megatron warns of much, also through the shim
        config.addinivalue_line("filterwarnings", f"ignore:::{module}")


def pytest_report_header():
    return f"megatron-core {rig.RELEASE}"


@pytest.fixture
def one_rank():
    """Megatron needs its process groups even in one process."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rig.lay_out()
    yield
    rig.parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
