import os
import subprocess
import sys

PROGRAM = """
import gc
from zmqdist.serialization.definitions import PEER
from zmqdist.serialization.pickling import pack

class Temporary:
    def __del__(self):
        gc.collect()  # as another thread may, when freeing a tensor lets go of the GIL

class Sent:
    def __reduce__(self):
        return list, ([Temporary() for _ in range(3)],)

gc.freeze()
pack([Sent(), Sent()], PEER)
"""


def test_a_collection_while_a_pickler_drops_its_temporaries_does_not_crash():
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, timeout=60)
    assert done.returncode == 0
