import pytest

from tests.failures.sandbox import ROOT, finish


@pytest.mark.parametrize("ending", ["raise KeyError('mine')", "sys.exit(0)", "os._exit(3)"])
def test_without_a_launcher_uncaught_errors_name_only_the_first_cause(box, ending):
    """Rank 0 hosts the store and fails. Rank 1 dies of that. Only then does rank 2 look."""
    script = box.write(
        f"""
        dist.init_process_group(timeout=30)
        dist.barrier()
        if RANK == 0:
            {ending}
        if RANK == 2:
            sys.stdin.read()
        dist.barrier()
        """,
        zmqdist=True,
    )
    ranks = [box.start_rank(rank, 3, script, stdin=-1) for rank in range(3)]
    for result in map(finish, ranks[1:]):
        assert result.returncode == 1
        last_line = result.stderr.splitlines()[-1]
        assert "PeerFailedError" in last_line
        assert f"rank 0 (pid {ranks[0].pid})" in last_line
        assert "rank 1" not in last_line


def test_the_survivors_example_finishes_the_sum_without_its_dead_rank(box):
    result = box.job(4, "--keep-going", ROOT / "examples/survivors.py")
    assert f"total {sum(n * n for n in range(60_000))} from 3 ranks" in result.stdout, result.stderr
    assert "was killed by SIGKILL" in result.stderr
    assert result.returncode == 137
    assert box.leftovers() == []
