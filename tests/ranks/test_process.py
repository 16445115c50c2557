"""What a launcher's variables say about a process. Its choice of a GPU is tested in tests/gpus/test_devices.py."""

import pytest

from shardload import LayoutError
from shardload.ranks.launched import join_launched_job
from shardload.ranks.process import default_rank


def test_a_rank_of_minus_one_means_that_no_launcher_is_there(monkeypatch):
    for variable, value in {"LOCAL_RANK": "-1", "RANK": "-1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(variable, value)
    assert default_rank() is None
    assert join_launched_job(1) is None
    monkeypatch.setenv("RANK", "-2")
    with pytest.raises(LayoutError, match="RANK must be a whole number"):
        default_rank()
