"""Groups on two hosts: first by name alone, then in two network namespaces under torchrun."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import interrupt
from tests.jobs import needs
from tests.namespaces import LINK_SECOND_HOST
from zmqdist import ReduceOp

pytestmark = needs("torch")


def values(rank, count=6, dtype="float32"):
    return (np.arange(count) % 7 + 2 * rank + 1).astype(dtype)


def equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=not isinstance(found, list))


def every_operation(group=None):
    names, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
    ranks, size = range(len(names)), len(names)
    before = dist.transport_stats(group)["segment"]["calls"]
    for op, function, dtypes in [
        (ReduceOp.SUM, np.sum, ["float32", "int16", "float16", "complex128", "uint64"]),
        (ReduceOp.AVG, np.mean, ["float64"]),
        (ReduceOp.MAX, np.max, ["float32", "bool"]),
        (ReduceOp.BXOR, np.bitwise_xor.reduce, ["int32"]),
    ]:
        for dtype in dtypes:
            dist.all_reduce(x := values(rank, 50_000, dtype), op, group)
            equal(x, function([values(r, 50_000, dtype) for r in ranks], axis=0).astype(dtype))
    assert dist.transport_stats(group)["segment"]["calls"] > before
    for root in ranks:
        dist.broadcast((x := values(rank))[::-2], names[root], group, async_op=True).wait()
        equal(x[::-2], values(root)[::-2])
        dist.reduce(x := values(rank), names[root], group=group)
        equal(x, sum(map(values, ranks)) if rank == root else values(rank))
        outputs = [np.zeros(r, "float32") for r in ranks]
        dist.gather(values(rank, rank), outputs if rank == root else None, names[root], group)
        dist.scatter(
            x := np.zeros(rank, "float32"), outputs if rank == root else None, names[root], group
        )
        equal(x, values(rank, rank))

    dist.all_gather(outputs := [np.zeros(r, "float32") for r in ranks], values(rank, rank), group)
    equal(np.concatenate(outputs), np.concatenate([values(r, r) for r in ranks]))
    dist.all_gather_single(x := np.zeros((size, 6), "float32"), values(rank), group)
    equal(x, np.stack([values(r) for r in ranks]))
    dist.reduce_scatter_single(x := np.zeros(2, "float32"), values(rank, 2 * size), group=group)
    equal(x, sum(values(r, 2 * size) for r in ranks)[2 * rank :][:2])
    dist.scan(x := values(rank), group=group, exclusive=True)
    equal(x, sum(map(values, range(rank)), np.zeros(6, "float32")))
    dist.all_reduce(x := values(rank), ReduceOp.PREMUL_SUM(rank), group)
    equal(x, sum(r * values(r) for r in ranks))
    assert dist.all_to_all_values([(rank, r) for r in ranks], group) == [(r, rank) for r in ranks]
    dist.sendrecv(x := values(rank), names[rank - 1], x, names[(rank + 1) % size], group)
    equal(x, values((rank + 1) % size))
    dist.all_to_all_single(x := np.zeros(size, "float32"), values(rank, size), group=group)
    equal(x, np.array([values(r, size)[rank] for r in ranks]))

    after, before = names[(rank + 1) % size], names[rank - 1]
    sending = dist.isend(values(rank), after, group, tag=4)
    x = np.zeros(12, "float32")
    assert dist.recv(x[::2], None, group, tag=4) == before
    equal(x[::2], values((rank - 1) % size))
    sending.wait()
    if rank == 0:
        dist.send_object_list([{"x": values(9, 9000)}], names[-1], group)
    elif rank == size - 1:
        received = [None]
        assert dist.recv_object_list(received, group=group) == names[0]
        equal(received[0]["x"], values(9, 9000))
    assert [len(x) for x in dist.all_gather_values(np.ones(1000 * rank), group)] == [
        1000 * r for r in ranks
    ]
    dist.scatter_object_list(share := [None], [f"to {r}" for r in ranks], names[0], group)
    assert share == [f"to {rank}"]

    odd = values(rank, dtype="int32" if rank == size - 1 else "float32")
    with pytest.raises(dist.MismatchError, match=f"rank {names[-1]} passed int32"):
        dist.all_reduce(odd, group=group)
    with pytest.raises(dist.MismatchError):
        dist.all_to_all(
            [np.zeros(1) for _ in ranks], [np.zeros(1 + (rank == 0)) for _ in ranks], group
        )
    with pytest.raises(dist.DistBackendError, match="spans hosts"):
        dist.shared_empty(3, "uint8", group)
    dist.barrier(group)


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def on_hosts(tmp_path_factory):
    """Runs `work(rank, init)` with a rank for each letter, on ranks that import torch only once."""

    def on_rank(hosts, url, work):
        if (rank := int(os.environ["RANK"])) < len(hosts):
            os.environ.update(ZMQDIST_HOST_ID=hosts[rank], GLOO_SOCKET_IFNAME="lo")
            work(rank, lambda: dist.init_process_group(None, url, 60, len(hosts), rank))
            if dist.is_initialized():
                dist.destroy_process_group()

    def leave_the_launchers_group():
        if dist.is_initialized():
            dist.destroy_process_group()

    with dist.start(4) as ranks:
        ranks.run(leave_the_launchers_group)
        yield lambda hosts, work: ranks.run(
            on_rank, hosts, f"file://{tmp_path_factory.mktemp('hosts')}/store", work
        )


def test_every_operation_works_with_uneven_and_interleaved_hosts(on_hosts):
    def work(rank, init):
        init()
        every_operation()
        across, within = dist.new_group([1, 3]), dist.new_group([0, 2])
        if rank % 2:
            every_operation(across)
        else:
            equal(dist.share(values(5), 2, within), values(5))

    on_hosts("abaa", work)


def test_messages_and_mismatches_between_hosts_are_as_on_one_host(on_hosts):
    def work(rank, init):
        init()
        peer, brief = 1 - rank, dist.new_group(timeout=3)
        posted = dist.irecv(x := np.zeros(6, "float32"), peer, brief, tag=2**40)
        time.sleep(3.3)  # the timeout counts only while somebody waits
        dist.send(values(rank), peer, brief, tag=2**40)
        assert posted.wait()
        equal(x, values(peer))

        with pytest.raises(dist.MismatchError, match=r"input=float64\[3, 2\]"):
            dist.all_gather(list(np.zeros((2, 2, 3))), np.ones((3, 2) if rank else (2, 3)))
        for tag in (1, 2):
            dist.send(values(rank, 2_000_000), peer, tag=tag)
        with pytest.raises(dist.MismatchError, match="2000000 elements of float32 with tag 2"):
            dist.recv(np.zeros(2_000_000, "int32"), peer, tag=2)
        with pytest.raises(dist.DistTimeoutError, match=f"tag 1 from rank {peer} is waiting"):
            dist.irecv(np.zeros(1), peer, tag=3).wait(0.1)

        interrupted = dist.new_group()
        if rank == 0:
            interrupt(dist.send, np.ones(1), peer, group=interrupted)
        else:
            with pytest.raises(dist.DistBackendError, match="[Cc]onnection"):
                dist.barrier(interrupted)

        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="barrier"):
                dist.barrier(dist.new_group(), timeout=0.2)
        else:
            unused = dist.new_group()
        dist.barrier()
        if rank == 0:
            with pytest.raises(dist.PeerFailedError, match="rank 1 left"):
                dist.recv(np.zeros(1), peer, tag=4)
        else:
            dist.destroy_process_group(unused)

    on_hosts("ab", work)


@pytest.mark.slow
def test_a_rank_exits_once_other_hosts_have_taken_its_sends_or_have_left(capfd):
    def work(rank):
        os.environ["ZMQDIST_HOST_ID"] = str(rank)
        dist.init_process_group(timeout=60)
        taken, ignored = dist.new_group(), dist.new_group()
        if rank == 0:
            for group in (taken, ignored):
                dist.isend(values(rank), 1, group)
            return
        with pytest.raises(dist.DistBackendError):  # rank 0 has begun to exit
            dist.barrier()
        dist.recv(received := values(rank), 0, taken)
        assert (received == values(0)).all()

    dist.spawn(work, nprocs=2)
    assert not capfd.readouterr().err


def test_a_death_on_one_host_fails_the_ranks_of_both(on_hosts, tmp_path):
    def work(rank, init):
        victim = os.fork() if rank == 3 else 0  # so that the job itself ends well
        if victim:
            os.waitpid(victim, 0)
            return
        init()
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError) as raised:
            for _ in range(2):
                dist.barrier()
        assert not isinstance(raised.value, dist.DistTimeoutError)
        assert rank != 2 or raised.value.ranks == [3]
        dist.FileStore(tmp_path / "alive", 3).barrier("nobody had to exit for that", 3, 30)

    on_hosts("aabb", work)


@pytest.mark.slow
def test_without_torch_a_group_that_spans_hosts_is_refused():
    def work(rank):
        os.environ["ZMQDIST_HOST_ID"] = str(rank)
        if rank:
            sys.modules["torch"] = None
        with pytest.raises(dist.DistBackendError, match="needs torch.*rank 1"):
            dist.init_process_group()

    dist.spawn(work, nprocs=2)


def under_torchrun():
    import torch
    import torch.distributed

    dist.init_process_group(timeout=60)
    every_operation()
    with pytest.raises(dist.DistBackendError, match="one machine"):
        dist.rpc.init_rpc(f"worker{dist.get_rank()}")
    torch.distributed.init_process_group("zmqdist")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[3.0 * dist.get_rank()]])).backward()
    sys.stdout.write(f"gradient {model.module.weight.grad.item()}\n")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


# Runs in a new namespace of its own, whose only link leads to the second host's.
TWO_HOSTS = f"""{LINK_SECOND_HOST}
host='ip link set lo up; ip address add 10.77.0.$0/24 dev eth0; ip link set eth0 up
mount -t tmpfs tmpfs /dev/shm
exec "$PYTHON" -m torch.distributed.run --nnodes 2 --node-rank $(($0 - 1)) --nproc-per-node $0 \
    --master-addr 10.77.0.1 --master-port 29400 "$SCRIPT"'
ip netns exec second unshare --mount sh -ec "$host" 2 &
unshare --mount sh -ec "$host" 1
wait $!
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_two_network_namespaces_with_their_own_shared_memory_are_found_to_be_two_hosts(tmp_path):
    isolate = [
        "unshare",
        "--net",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
    ]
    if subprocess.run([*isolate, "ip link"], capture_output=True).returncode:
        pytest.skip("needs ip, and the right to make namespaces")
    (script := tmp_path / "script.py").write_text(
        f"from {__name__} import under_torchrun as f; f()"
    )
    settings = {"PYTHON": sys.executable, "SCRIPT": str(script), "PYTHONPATH": os.getcwd()}
    env = os.environ | settings | {"GLOO_SOCKET_IFNAME": "eth0"}
    done = subprocess.run(
        [*isolate, TWO_HOSTS], env=env, capture_output=True, text=True, timeout=280
    )
    assert (done.returncode, done.stdout) == (0, "gradient 3.0\n" * 3), done.stderr[-4000:]
