"""`start`: ranks that stay between calls."""

import contextlib
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import all_gone, finish
from tests.forking import held_by_another_thread, in_a_child
from tests.notebook import notebook
from tests.polling import eventually


@pytest.fixture(scope="module")
def three():
    with dist.start(3, group_timeout=30) as ranks:
        yield ranks


def total(group=None):
    array = np.array([dist.get_rank() + 1])
    dist.all_reduce(array, group=group)
    return int(array[0])


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.second = second


def test_arguments_reach_the_function_whatever_their_names(three):
    results = three.run(lambda a, fn, self: (a + dist.get_rank(), fn, self), 10, fn=1, self=2)
    assert results == [(10, 1, 2), (11, 1, 2), (12, 1, 2)]


def test_globals_last_on_the_ranks_until_the_caller_changes_them(box):
    script = """
        data, seen, rate, table = None, [], 1, np.zeros(2**15)

        def load():
            global data
            data = 10 * dist.get_rank()

        def step():
            seen.append(rate)
            return data, seen, int(table[-1])

        with dist.start(2) as ranks:
            ranks.run(load)
            print(ranks.run(step))
            rate, table[-1] = 2, 5
            print(ranks.run(step)[1])
            seen = []
            print(ranks.run(step)[1], data)
        """
    result = box.python(box.write(script, zmqdist=True))
    assert (result.stdout.splitlines(), result.stderr) == (
        ["[(0, [1], 0), (10, [1], 0)]", "(10, [1, 2], 5)", "(10, [2], 5) None"],
        "",
    )
    assert box.leftovers() == []


def test_globals_stay_right_through_failures_and_inside_objects(box):
    script = """
        import contextlib, threading

        class Scaler:
            def __init__(self):
                self.lock, self.offset = threading.Lock(), 0

            def apply(self):
                return scale + self.offset

        config, count, scale, scaler = {"divisor": 1}, 0, 1, Scaler()

        def divide():
            global count
            count += 1
            return 10 // config["divisor"], count

        with dist.start(1) as ranks:
            ranks.push(count=0)
            for config["divisor"] in (0, 1, 0, 1):
                with contextlib.suppress(dist.ProcessFailedError):
                    print(*ranks.run(divide))
            for scale, scaler.offset in [(1, 0), (3, 0), (3, 10)]:
                print(*ranks.run(lambda: scaler.apply()))
        """
    result = box.python(box.write(script, zmqdist=True))
    assert result.stdout.splitlines() == ["(10, 2)", "(10, 4)", "1", "3", "13"], result.stderr


@pytest.mark.parametrize("others", ["collective", "receive", "send", "sleep", "raise"])
def test_after_one_rank_raises_the_ranks_and_their_groups_go_on(three, others):
    def make_groups():
        global world, pair
        world, pair = dist.group.WORLD, dist.new_group([0, 2])

    def fail():
        if dist.get_rank() == 2 or others == "raise":
            raise Odd(dist.get_rank(), others)
        {
            "collective": total,
            "receive": lambda: dist.recv(np.ones(1), 2),
            "send": lambda: dist.send(np.array([-1]), 2),
            "sleep": lambda: time.sleep(60),
        }[others]()

    def use_groups():
        rank, inbox = dist.get_rank(), np.array([0])
        dist.send(np.array([rank]), (rank + 2) % 3)
        dist.recv(inbox, (rank + 1) % 3)
        assert world == dist.group.WORLD
        return total(world), rank != 1 and total(pair), inbox[0]

    pids = three.run(os.getpid)
    three.run(make_groups)
    with pytest.raises(dist.ProcessFailedError, match=r"(?s)in fail.*Odd") as raised:
        three.run(fail)
    cause = raised.value.__cause__
    assert (type(cause), cause.second, str(cause)[0]) == (Odd, others, str(raised.value.rank))
    assert others == "raise" or raised.value.rank == 2
    assert three.run(use_groups) == [(6, 4, 1), (6, False, 2), (6, 4, 0)]
    assert three.run(os.getpid) == pids


def test_launch_raises_with_the_original_exception_as_the_cause():
    with pytest.raises(dist.ProcessFailedError) as raised:
        dist.launch(lambda: {}["missing"], 1)
    assert type(raised.value.__cause__) is KeyError


@pytest.mark.parametrize("caught", [(), KeyboardInterrupt], ids=["uncaught", "caught"])
def test_after_ctrl_c_the_ranks_and_their_group_go_on(three, caught):
    caller = os.getpid()

    def stuck():
        with contextlib.suppress(caught):
            dist.barrier()
            if dist.get_rank() == 0:
                os.kill(caller, signal.SIGINT)
                time.sleep(60)
            total()

    with pytest.raises(KeyboardInterrupt):
        three.run(stuck)
    assert three.run(total) == [6] * 3


def test_what_cannot_be_pickled_fails_only_that_call(three):
    with pytest.raises(TypeError, match="cannot be pickled"):
        three.run(print, (n for n in range(3)))
    with pytest.raises(dist.ProcessFailedError, match="cannot pickle"):
        three.run(threading.Lock)
    with pytest.raises(dist.ProcessFailedError, match="SystemExit: 3"):
        three.run(lambda: exit(3))
    assert three.run(total) == [6] * 3


def private_bytes():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon"))


@pytest.mark.parametrize("layout", [np.asarray, np.transpose, np.flip])
def test_a_large_array_costs_a_reader_nothing_and_a_write_stays_private(three, layout):
    array = layout(np.arange(2**22).reshape(2**11, -1))

    def read(other, before):
        sums = int(array.sum()), int(other.sum())
        added = private_bytes() - before[dist.get_rank()]
        array[0, 0] = -dist.get_rank()
        dist.barrier()
        return sums, added < array.nbytes / 4, int(array[0, 0]), array[1, 2]

    results = three.run(read, np.ones(2**20 + 1, np.uint8), three.run(private_bytes))
    expected = (array.sum(), 2**20 + 1)
    assert results == [(expected, True, -rank, array[1, 2]) for rank in range(3)]


def test_calls_leave_no_descriptors_or_mappings_behind(three):
    def held(_):
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("zmqdist-task")

    assert len({tuple(three.run(held, np.ones(2**15))) for _ in range(20)}) == 1


def test_a_python_without_memfd_create_can_start_ranks(box):
    (box.folder / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', 0)")
    script = box.write("print(dist.launch(lambda: hasattr(os, 'memfd_create'), 1))", zmqdist=True)
    result = finish(box.start(script, env={"PYTHONPATH": str(box.folder)}))
    assert result.stdout == "[False]\n", result.stderr


def test_a_kept_argument_holds_no_descriptor(three):
    def keep(array):
        globals().setdefault("kept", []).append(array)
        return len(os.listdir("/proc/self/fd"))

    assert len({tuple(three.run(keep, np.ones(2**15))) for _ in range(5)}) == 1
    three.run(lambda: globals()["kept"].clear())


@pytest.mark.parametrize("when", ["during a call", "between calls"])
def test_a_death_is_named_and_closes_the_others(box, when):
    ranks = dist.start(2)
    pids = ranks.run(os.getpid)
    if when == "between calls":
        os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(dist.ProcessFailedError, match="rank 1 was killed by SIGKILL"):
        ranks.run(lambda: os.kill(pids[1], signal.SIGKILL) if dist.get_rank() else total())
    assert all_gone(pids) and box.leftovers() == []
    with pytest.raises(dist.DistError, match=r"closed after an error \(rank 1 was killed"):
        ranks.run(total)


def test_dropping_the_object_ends_the_ranks_and_the_timeout_reaches_their_group():
    ranks = dist.start(1, group_timeout=7)
    ((pid, seconds),) = ranks.run(lambda: (os.getpid(), dist.group.WORLD._member.options.seconds))
    del ranks
    gc.collect()
    assert all_gone([pid]) and seconds == 7


def test_a_child_may_close_its_copy_of_ranks_that_another_thread_is_running(three):
    with held_by_another_thread(three._lock):
        in_a_child(three.close)
    assert three.run(dist.get_rank) == [0, 1, 2]


def test_the_ranks_end_with_a_killed_caller_although_its_forked_child_lives(box):
    script = """
        import warnings
        ranks = dist.start(1)
        print(*ranks.run(os.getpid), flush=True)
        warnings.simplefilter("ignore")
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        sys.stdin.read()
        """
    caller = box.start(box.write(script, zmqdist=True), stdin=-1)
    pid = int(caller.stdout.readline())
    eventually(lambda: all_gone([pid]))
    assert finish(caller).stderr == ""


def test_a_jupyter_kernel_keeps_its_ranks_between_cells_and_a_restart_ends_them(box, monkeypatch):
    with notebook(box, monkeypatch) as (kernel, cell):
        cell("import os, zmqdist as dist; ranks = dist.start(2)")
        cell("def load():\n global data; data = dist.get_rank() + 1\nranks.run(load)")
        assert cell("ranks.run(lambda: data / dist.get_rank())")[0] == "ProcessFailedError"
        stuck = "ranks.run(lambda: dist.barrier() if dist.get_rank() else print('waiting'))"
        assert cell(stuck, interrupt_at="[0] waiting")[0] == "KeyboardInterrupt"
        assert cell("print(ranks.run(lambda: dist.all_gather_values(data))[0])") == (None, "[1, 2]")
        pids = cell("print(*ranks.run(os.getpid))")[1].split()
        assert len(pids) == 2
        kernel.restart_kernel(now=True)
        eventually(lambda: all_gone(pids))
