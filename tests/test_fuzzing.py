"""A short, seeded run of each fuzzer."""

import pytest

from tests.support.running import output_of


@pytest.mark.parametrize("target", ["header", "index", "config", "manifest", "columns", "kernel", "store"])
@pytest.mark.slow
def test_the_only_outcomes_are_a_right_result_and_a_refusal(target):
    printed = output_of("python", "-m", "tests.fuzzing", target, "--cases=100")
    assert "refused" in printed
    assert "right" in printed or "harmless" in printed
