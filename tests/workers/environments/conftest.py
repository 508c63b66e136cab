import pytest

from tests.support.wheels import write_wheel


@pytest.fixture
def wheels(tmp_path, settings):
    """A folder of wheels that stands for the index, with an empty folder of environments."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    write_wheel(folder, "apple", "1.0", requires=["pear<2"])
    write_wheel(folder, "pear", "1.0")
    write_wheel(folder, "pear", "2.0")
    settings.BATCHLINE_PACKAGE_INDEX = str(folder)
    settings.BATCHLINE_ENVIRONMENTS = tmp_path / "environments"
    return folder
