"""Plain processes find each other, with no launcher of ours."""

import os
import socket

import numpy as np
import pytest

import zmqdist as dist
from tests.polling import eventually
from tests.store.processes import free_port

PRELUDE = """
    import numpy as np

    def total(value, group=None):
        array = np.array([value])
        dist.all_reduce(array, group=group)
        return int(array[0])
"""
JOIN = PRELUDE + "    dist.init_process_group(timeout=60, **how); print(total(value))"
REFUSED = """
    try:
        dist.init_process_group(timeout=60, **how)
    except dist.DistError as error:
        print(type(error).__name__, error)
    else:
        print("joined")
    input()
"""


def variables(rank, size, port, host="localhost"):
    values = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}


def test_every_form_works_again_and_again_and_leaves_nothing(script, folder):
    code = """
    served = dist.ZmqStore(f"ipc://{folder}/own", is_master=rank == 0)
    forms = [
        {},
        {"init_method": "env://"},
        {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": 3},
        {"init_method": f"ipc://{folder}/socket?rank={rank}&world_size=3"},
        {"init_method": f"file://{folder}/with%20space"},
        {"init_method": served.endpoint},
        {"store": served},
        {"store": dist.PrefixStore("job", dist.FileStore(f"{folder}/file", 3))},
    ]
    for number, how in enumerate(forms):
        for turn in range(4):
            time.sleep(0.02 * (turn == rank))
            dist.init_process_group(timeout=60, **how)
            assert (dist.get_rank(), dist.get_world_size()) == (rank, 3)
            print(total(10**rank * (turn + 1)))
            dist.destroy_process_group()
    """
    port = free_port()
    ranks = [
        script(PRELUDE + code, variables(rank, 3, 29500), rank=rank, port=port, folder=str(folder))
        for rank in range(3)
    ]
    for rank in ranks:
        assert rank.finish().split() == ["111", "222", "333", "444"] * 8
    assert list(folder.iterdir()) == []


def test_arguments_win_over_the_url_and_the_url_over_the_environment(folder, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "9")
    dist.init_process_group(init_method=f"file://{folder}/f?rank=0&world_size=7", world_size=1)
    found = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    assert found == (0, 1)


def test_groups_share_one_store_at_the_same_time(script, master):
    code = """
    store = dist.ZmqStore(endpoint)
    dist.init_process_group(store=store, rank=rank % 2, world_size=2, group_name=str(rank // 2))
    first, second = dist.ProcessGroup(store, rank, 4), dist.ProcessGroup(store, 3 - rank, 4)
    print(total(10**rank), total(10**rank, first), total(second.rank() * 10**rank, second))
    """
    ranks = [script(PRELUDE + code, rank=rank, endpoint=master.endpoint) for rank in range(4)]
    assert [rank.finish() for rank in ranks] == ["11 1111 123"] * 2 + ["1100 1111 123"] * 2


@pytest.mark.parametrize("pair", ["prefix-torch"], indirect=True)
def test_a_torch_store_will_do(pair, background):
    def member(rank):
        store = pair[rank].underlying_store.underlying_store
        group, array = dist.ProcessGroup(store, rank, 2, timeout=20), np.array([10**rank])
        dist.all_reduce(array, group=group)
        dist.destroy_process_group(group)
        return array[0]

    for _ in range(2):
        assert [m.result() for m in [background(member, 0), background(member, 1)]] == [11, 11]


def test_jobs_start_at_once_without_name_resolution_and_with_a_long_tmpdir(script, folder):
    long = folder / ("t" * 200)
    long.mkdir()
    broken = "    import socket; socket.getaddrinfo = socket.gethostbyname = None"
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:  # as under torchrun
        jobs = [
            (taken.getsockname()[1], {}),
            (29500, {}),
            (29500, {"init_method": f"tcp://localhost:{port}"}),
        ]
        ranks = [
            script(
                broken + JOIN,
                variables(rank, 2, master_port) | {"TMPDIR": str(long)},
                how=how,
                value=(rank + 1) * 10**job,
            )
            for job, (master_port, how) in enumerate(jobs)
            for rank in range(2)
        ]
        assert [rank.finish() for rank in ranks] == ["3", "3", "30", "30", "300", "300"]


def test_launched_jobs_with_defaults_do_not_meet(folder, monkeypatch, background):
    (folder / ("t" * 200)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / ("t" * 200)))
    jobs = [background(dist.launch, dist.all_gather_values, 2, (job,)) for job in "ab"]
    assert [job.result() for job in jobs] == [[[job] * 2] * 2 for job in "ab"]


def test_launched_ranks_split_into_jobs_by_master_port(folder):
    def split():
        rank = dist.get_rank()
        dist.destroy_process_group()
        os.environ["MASTER_PORT"] = str(29500 + rank % 2)
        dist.init_process_group(rank=rank // 2, world_size=2, timeout=20)
        return dist.all_gather_values(rank)

    assert dist.launch(split, 4) == [[0, 2], [1, 3]] * 2


@pytest.mark.parametrize("url", ["env://", "ipc://{}/socket", "file://{}/file"])
def test_what_a_killed_job_left_does_not_reach_the_next(script, folder, url):
    how = {"init_method": url.format(folder)}
    code = """
        from zmqdist.rendezvous.protocol import Rendezvous
        from zmqdist.rendezvous.init_method import resolve_init_method
        place = resolve_init_method(how["init_method"], None, 0, 2, 60)
        Rendezvous._wait = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        Rendezvous(place, "init_process_group/", 60).join({"stale": "setting"})
    """
    assert script(code, variables(0, 2, 1), how=how).process.wait() == -9
    assert list(folder.iterdir())
    ranks = [script(JOIN, variables(rank, 2, 1), how=how, value=rank + 1) for rank in (1, 0)]
    assert [rank.finish() for rank in ranks] == ["3", "3"]
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ([(0, 3, 0), (1, 3, 0), (1, 3, 0)], "both claim rank 1"),
        ([(0, 3, 0), (1, 2, 0), (2, 3, 0)], "disagree on the world size"),
        ([(0, 2, 0), (1, 2, 4096)], "disagree on shm_threshold"),
    ],
)
def test_ranks_that_do_not_fit_together_are_all_refused(script, claims, words):
    ranks = [
        script(REFUSED, variables(rank, size, 1), how={"shm_threshold": threshold})
        for rank, size, threshold in claims
    ]
    for rank in ranks:
        assert words in rank.line()


def test_a_second_job_at_a_live_address_is_refused(script):
    first = [script(REFUSED, variables(rank, 2, 1), how={}) for rank in range(2)]
    assert [rank.line() for rank in first] == ["joined"] * 2
    second = script(REFUSED, variables(0, 2, 1), how={})
    assert "already in use" in second.line()


def test_a_port_that_another_program_holds_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(dist.DistNetworkError, match="already in use; choose another port"),
    ):
        url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        dist.init_process_group(init_method=url, rank=0, world_size=1)


def test_a_host_that_dies_is_named(script, folder):
    how = {"init_method": f"ipc://{folder}/socket"}
    host, guest = (script(REFUSED, variables(rank, 3, 1), how=how) for rank in range(2))
    with dist.ZmqStore(how["init_method"]) as store:
        log = eventually(lambda: [key for key in store.list_keys() if key.endswith("/log")])[0]
        eventually(lambda: store.get(log).count(b"PeerInfo") == 2)
    host.kill()
    assert guest.line().endswith("rank 0 died or left")


@pytest.mark.parametrize(("rank", "absent"), [(0, [1, 2]), (1, [0])])
def test_a_timeout_names_the_absent(folder, rank, absent):
    with pytest.raises(dist.DistTimeoutError) as caught:
        dist.init_process_group(None, f"ipc://{folder}/socket", 0.1, 3, rank)
    assert caught.value.ranks == absent
    assert not dist.is_initialized()
    eventually(lambda: not list(folder.iterdir()))


@pytest.mark.parametrize(
    ("changes", "how", "words"),
    [
        ({"RANK": ""}, {}, "RANK is not set; pass rank="),
        ({"WORLD_SIZE": " "}, {}, "WORLD_SIZE is not set"),
        ({"MASTER_ADDR": ""}, {}, "needs MASTER_ADDR"),
        ({"MASTER_PORT": ""}, {}, "needs MASTER_PORT"),
        ({"MASTER_PORT": "http"}, {}, "MASTER_PORT must be a whole number"),
        ({"MASTER_PORT": "70000"}, {}, "MASTER_PORT must lie between"),
        ({"RANK": "1.0"}, {}, "RANK must be a whole number"),
        ({"RANK": "2"}, {}, "rank 2 is not in a world of 2"),
        ({}, {"world_size": 0}, "at least 1"),
        ({}, {"init_method": "127.0.0.1:1"}, "must be env://, tcp://HOST:PORT"),
        ({}, {"init_method": "file://"}, "must be env://"),
        ({}, {"init_method": "tcp://127.0.0.1"}, "write tcp://HOST:PORT"),
        ({}, {"init_method": "tcp://127.0.0.1:0"}, "port 0"),
        ({}, {"init_method": "env://?rank=x"}, "rank in the URL"),
        ({}, {"init_method": "env://?size=2"}, "not 'size'"),
        ({}, {"init_method": "env://", "store": dist.HashStore()}, "not both"),
    ],
)
def test_a_bad_variable_or_url_says_what_to_set(folder, monkeypatch, changes, how, words):
    for name, value in (variables(1, 2, 1) | changes).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        dist.init_process_group(timeout=1, **how)
