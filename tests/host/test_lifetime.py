import sys

from zmqdist.host.lifetime import Closer, Stage, ending_by_exception

IMPORTS = "from zmqdist.host.lifetime import Closer, Stage, ending_by_exception\n"


class Owner:
    pass


def test_a_closer_runs_once_when_called_or_when_its_owner_goes():
    closed, owner = [], Owner()
    early = Closer(owner, Stage.GROUPS, lambda: closed.append("called"))
    Closer(owner, Stage.GROUPS, lambda: closed.append("collected"))
    early()
    early()
    del owner
    assert closed == ["called", "collected"]


def test_an_exception_that_the_program_has_survived_does_not_count(monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyError(), raising=False)
    assert not ending_by_exception()


def test_at_exit_the_stages_close_in_order_even_if_one_fails(box):
    text = """
Closer(sys, Stage.SERVERS, lambda: print("server", ending_by_exception()))
Closer(sys, Stage.CLIENTS, lambda: 1 / 0)
Closer(sys, Stage.GROUPS, lambda: print("group"))
raise KeyError
"""
    result = box.python(box.write(IMPORTS + text))
    assert result.stdout == "group\nserver True\n"
    assert "ZeroDivisionError" in result.stderr


def test_a_multiprocessing_child_disowns_its_parents_things_and_closes_its_own(box):
    text = """
import multiprocessing
Closer(sys, Stage.GROUPS, lambda: print("parent closes"), lambda: print("child disowns"))
child = multiprocessing.get_context("fork").Process(
    target=Closer, args=(sys, Stage.GROUPS, lambda: print("child closes", flush=True))
)
child.start()
child.join()
"""
    assert box.python(box.write(IMPORTS + text)).stdout == (
        "child disowns\nchild closes\nparent closes\n"
    )


def test_what_outlives_the_modules_ends_quietly(box):
    """Once numba has compiled a function, it keeps a program's globals for that long."""
    text = """
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        others = dist.FileStore("store"), dist.TCPStore("127.0.0.1", store.port)
        dist.init_process_group(shm_threshold=100)
        world = dist.group.WORLD
        sys.kept = list(sys.modules.values())
        """
    result = box.python(box.write(text, zmqdist=True))
    assert (result.returncode, result.stderr) == (0, "")


def test_an_exit_handler_may_be_the_first_to_need_a_thread(box):
    """Python 3.12 refuses to start one there."""
    text = """
        import atexit

        @atexit.register
        def report():
            total = np.ones(1)
            time.sleep(0.1 * RANK)
            work = dist.all_reduce(total, async_op=True)
            print(work.get_future().then(lambda _: total[0]).wait())
            with dist.TCPStore("127.0.0.1", 0, is_master=True) as store:
                print(store.add("n", 3))

        dist.init_process_group()
        """
    result = box.job(2, "--no-tags", box.write(text, zmqdist=True))
    assert (sorted(result.stdout.split()), result.stderr) == (["2.0", "2.0", "3", "3"], "")
