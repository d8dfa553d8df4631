"""Each test here has a real, private tmpfs over /dev/shm."""

import pytest

from tests.failures.sandbox import can_mount, with_own_shm

pytestmark = pytest.mark.skipif(not can_mount(), reason="mount namespaces are refused here")

FULL_SIZE = """
    import warnings

    def work():
        rank, size = dist.get_rank(), dist.get_world_size()
        count = 25_000_000  # 200 MB
        array = np.arange(count) if rank == 0 else np.empty(count, int)
        dist.broadcast(array, 0)
        assert np.array_equal(array, np.arange(count))
        part = array[:10_000_000]  # 80 MB
        dist.all_reduce(part, group=dist.new_group())
        assert np.array_equal(part, np.arange(len(part)) * size)
        if rank == 0:
            dist.send(array[-len(part):], 1)
        elif rank == 1:
            dist.recv(part, 0)
            assert np.array_equal(part, array[-len(part):])
        value = dist.broadcast_value(array[-len(part):] if rank == 0 else None)
        assert np.array_equal(value, array[-len(part):])
        return {name for name, stats in dist.transport_stats().items() if stats["bytes"]}

    def rank_main():
        dist.destroy_process_group()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dist.init_process_group()
            return sorted(work()), [str(warning.message)[:16] for warning in caught]
    """
FILL = """
    def fill():
        with open("/dev/shm/filler", "ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(4096))
            except OSError:
                pass
    """


def run(box, text, size="64m"):
    result = box.python(
        box.write(text, zmqdist=True),
        prefix=with_own_shm(f"size={size}"),
        env={"PYTHONWARNINGS": "ignore"},
        seconds=100,
    )
    assert result.returncode == 0, result.stderr
    assert box.leftovers() == []
    return result.stdout.strip()


def test_200_megabytes_pass_through_64_without_a_warning(box):
    main = """
    for transports, caught in dist.launch(rank_main, 3):
        assert "segment" in transports and "zmq" not in transports and not caught, caught
    print(os.listdir("/dev/shm"))
    """
    assert run(box, FULL_SIZE + main) == "[]"


def test_with_none_free_all_ranks_agree_on_zeromq_and_warn_once(box):
    main = """
    fill()
    print(dist.launch(rank_main, 2))
    """
    assert run(box, FULL_SIZE + FILL + main, "1m") == str([(["zmq"], ["no shared memory"])] * 2)


def test_memory_that_runs_out_in_mid_job_never_gives_sigbus(box):
    main = """
    def rank_main():
        rank = dist.get_rank()
        if rank == 0:
            fill()
        dist.barrier()
        array = np.arange(2**18) * (rank + 1)
        dist.all_reduce(array)
        dist.all_reduce(array, group=dist.new_group())
        inbox = np.empty_like(array)
        work = dist.isend(array + rank, 1 - rank)
        dist.recv(inbox, 1 - rank)
        work.wait()
        assert np.array_equal(inbox, np.arange(2**18) * 6 + 1 - rank)
        try:
            dist.shared_empty(2**20, float)[:] = 1
        except dist.DistBackendError:
            return dist.all_gather_values(rank)

    print(dist.launch(rank_main, 2))
    """
    assert run(box, FILL + main, "16m") == "[[0, 1], [0, 1]]"


def test_memory_returns_after_the_sender_the_receiver_or_everybody_is_killed(box):
    main = """
    import threading
    from shm import free_bytes

    def rank_main(victims):
        rank, array = dist.get_rank(), np.arange(2**20)
        kept = dist.share(array if rank == 0 else None)
        assert free_bytes() < before - kept.nbytes
        if rank in victims:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:
            dist.broadcast(array, 0)
            dist.send(array, 1) if rank == 0 else dist.recv(array, 0)
            dist.share(array if rank == 0 else None)

    before = free_bytes()
    for victims in ([0], [1], [0, 1]):
        try:
            dist.launch(rank_main, 2, (victims,))
        except dist.ProcessFailedError as error:
            assert error.exitcode == -9 and error.rank in victims, error
        print(free_bytes() - before, os.listdir("/dev/shm"))
    """
    assert run(box, main).splitlines() == ["0 []"] * 3


def test_slices_outlive_their_group_and_give_the_memory_back_when_dropped(box):
    main = """
    import gc
    from shm import free_bytes

    def rank_main():
        rank, array = dist.get_rank(), np.arange(2**20)
        shared = dist.share(array if rank == 0 else None)[5::7]
        received = dist.broadcast_value(array if rank == 0 else None)[5::7]
        dist.destroy_process_group()
        gc.collect()
        assert np.array_equal(shared, array[5::7]) and np.array_equal(received, array[5::7])
        assert free_bytes() < before
        dist.init_process_group()
        del shared, received
        dist.barrier()
        dist.destroy_process_group()
        deadline = time.monotonic() + 10
        while free_bytes() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        return free_bytes() - before

    before = free_bytes()
    print(dist.launch(rank_main, 2))
    """
    assert run(box, main) == "[0, 0]"
