import json
import os

import pytest

from tests.failures.sandbox import ROOT, can_mount, with_own_shm

JOBS = int(os.environ.get("CHAOS_JOBS", "1000"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))


@pytest.mark.chaos
@pytest.mark.timeout(0)  # each job has its own limit
def test_random_kills_give_no_hang_no_wrong_result_and_no_leftovers(box, capsys):
    arguments = [JOBS, SEED, box.folder, *["--own-shm"] * can_mount()]
    result = box.python(
        *("-m", "tests.failures.chaos", *arguments),
        prefix=with_own_shm("size=64m") if can_mount() else (),
        env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        seconds=None,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    endings = json.loads(result.stdout)
    assert sum(endings.values()) == JOBS
    with capsys.disabled():
        print(f"\n{JOBS} jobs{'' if can_mount() else ', /dev/shm not checked'}: {endings}")
