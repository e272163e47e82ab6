import pytest

from tests.experiment.helpers import train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of `train` with no options. Tests only read it."""
    return train(tmp_path_factory.mktemp("unbroken")).path
