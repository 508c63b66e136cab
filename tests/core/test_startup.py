import subprocess
import sys

NESTED = """
import gc, weakref
from batchline.core.system.startup import importing

class Cycle:
    def __init__(self):
        self.me = self

with importing():
    with importing():
        pass
    assert not gc.isenabled()
later = weakref.ref(Cycle())
kept = [[] for _ in range(100_000)]
assert later() is None
"""


def test_garbage_is_collected_again_once_the_imports_are_done():
    subprocess.run([sys.executable, "-c", NESTED], check=True)
