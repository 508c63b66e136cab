import pytest

from tests.workers.environments.packages import wheel


@pytest.fixture
def wheels(tmp_path, settings):
    """A folder of wheels that stands for the index, with an empty folder of environments."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    wheel(folder, "apple", "1.0", ["pear<2"])
    wheel(folder, "pear", "1.0")
    wheel(folder, "pear", "2.0")
    settings.BATCHLINE_PACKAGE_INDEX = str(folder)
    settings.BATCHLINE_ENVIRONMENTS = tmp_path / "environments"
    return folder
