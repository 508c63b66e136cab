"""Starts a model's process. It is run by its path, perhaps in an environment that lacks batchline.

Only two packages are taken from the worker's installation, since the folder that holds them may
also hold the worker's release of every framework.
"""

import sys
from importlib import util
from pathlib import Path

for _name in ("batchline", "workers"):
    _spec = util.spec_from_file_location(_name, Path(__file__).parents[2] / _name / "__init__.py")
    assert _spec
    assert _spec.loader
    sys.modules[_name] = util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_name])

if __name__ == "__main__":
    from workers.processes.child import main

    main(*map(int, sys.argv[1:]))
