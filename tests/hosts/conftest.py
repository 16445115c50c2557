import pytest

from tests.checkpoint.training_steps import trained


@pytest.fixture(scope="session")
def saved_steps(tmp_path_factory):
    """The folders of three steps of one training run."""
    root = tmp_path_factory.mktemp("steps")
    for step in range(3):
        trained(step).save_pretrained(root / str(step))
    return [root / str(step) for step in range(3)]
