"""The fixture that several of this folder's tests share."""

import pytest

from tests.checkpoint.training_steps import trained


@pytest.fixture(scope="session")
def steps(tmp_path_factory):
    """Two steps of one run, whose sizes and headers are equal."""
    folders = [tmp_path_factory.mktemp("step") for _ in range(2)]
    for step, folder in enumerate(folders):
        trained(step).save_pretrained(folder)
    return folders
