import pytest

from tests.failures.sandbox import finish


@pytest.mark.parametrize("threshold", ["0", "1TiB"])
def test_forked_children_are_refused_and_do_their_parent_no_harm(box, threshold):
    """With no launcher, so that rank 0's children also inherit the store's server."""
    script = box.write(
        """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        dist.init_process_group(timeout=30, shm_threshold=sys.argv[1])
        peer, array = 1 - RANK, np.arange(5000) * (RANK + 1)
        dist.all_reduce(array.copy())
        inbox = np.zeros(3, int)
        pending = dist.irecv(inbox, peer)

        def misuse():
            for call in (
                dist.barrier,
                lambda: dist.all_reduce(array),
                lambda: dist.all_reduce(array, async_op=True).wait(),
                lambda: dist.all_gather_values(1),
                lambda: dist.send(array[:3], peer),
                lambda: dist.recv(array[:3], peer),
                pending.wait,
                dist.new_group,
            ):
                try:
                    call()
                except dist.DistBackendError as error:
                    assert "forked child" in str(error), error
                else:
                    raise AssertionError("a forked child used the group")
            dist.destroy_process_group()

        for child in (lambda: None, misuse):
            if (pid := os.fork()) == 0:
                child()
                sys.exit(0)  # runs the exit handlers
            assert os.waitpid(pid, 0)[1] == 0
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]

        dist.barrier()  # the peer's children must find its receive still pending
        dist.send(array[:3], peer)
        pending.wait()
        assert inbox.tolist() == [0, peer + 1, 2 * (peer + 1)]
        dist.all_reduce(array, group=dist.new_group())
        dist.all_reduce(array)
        assert np.array_equal(array, np.arange(5000) * 6)
        """,
        zmqdist=True,
    )
    ranks = [box.start_rank(rank, 2, script, threshold) for rank in range(2)]
    assert [(result.returncode, result.stderr) for result in map(finish, ranks)] == [(0, "")] * 2
    assert box.leftovers() == []


def test_forked_ranks_do_not_confuse_their_own_arrays_with_inherited_ones(box):
    script = """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        inherited = dist.empty(100_000)
        inherited[:] = 7

        def work(rank):
            dist.init_process_group(None, f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.send(inherited, 1) if rank == 0 else dist.recv(np.empty(100_000), 0)
            own = dist.empty(100_000)
            own[:] = rank + 1
            dist.all_reduce(own)
            dist.destroy_process_group()
            assert (own == 3).all()

        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=work, args=[rank]) for rank in range(2)]
        for step in ("start", "join"):
            for child in children:
                getattr(child, step)()
        print([child.exitcode for child in children], np.unique(inherited))
        """
    result = box.python(box.write(script, zmqdist=True))
    assert result.stdout == "[0, 0] [7.]\n", result.stderr
