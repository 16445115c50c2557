"""The recipes in launch/. Those for several nodes run in tests/hosts."""

import json

import pytest

from tests.support.running import output_of
from tests.support.servers import free_ports


@pytest.mark.slow
def test_accelerate(moe):
    port = f"PORT={free_ports(1)[0]}"
    report = json.loads(output_of("env", port, "launch/accelerate.sh", 2, moe, "--tp=2", "--verify", "--json"))
    assert (report["verified"], [own["rank"] for own in report["ranks"]]) == (True, [0, 1])
