"""A converter's packages are added beside a version's, and never replace one."""

import pytest

from batchline.core.config.environment import Lock
from batchline.core.errors import BatchlineError
from tests.support.wheels import write_wheel
from workers.environments.building import open_environment
from workers.environments.pythons import OWN_PYTHON
from workers.environments.steps import Steps
from workers.lifecycle.proof.packages import Installed
from workers.optimization.packages import add_packages


def test_only_what_is_missing_is_installed_at_a_release_that_fits(wheels):
    write_wheel(wheels, "apple", "2.0", requires=["pear>=2"])
    steps = Steps(print)
    own = open_environment(Lock(OWN_PYTHON, ("pear==1.0",)), "uid", False, steps)
    assert add_packages(["pear"], own, "uid", steps) is None
    added = add_packages(["apple", "pear"], own, "uid", steps)
    assert Installed.read(added).releases() == {"apple": "1.0"}
    with pytest.raises(BatchlineError, match="the converter needs apple, which cannot be added"):
        add_packages(["apple>=2"], own, "uid", steps)
    assert Installed.read(own).releases() == {"pear": "1.0"}
