"""A rank gets what it would from plain Python and from multiprocessing."""

import os
import re
import time
import zipfile

import pytest

from tests.failures.sandbox import finish


def succeeds(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def test_the_callers_shared_memory_survives_and_a_failed_ranks_is_freed(box):
    script = box.write(
        """
        from multiprocessing.shared_memory import SharedMemory

        def leak(rank):
            open("name", "w").write(SharedMemory(create=True, size=8).name)
            raise ValueError

        def write(rank, block):
            block.buf[rank] = 7

        try:
            dist.spawn(leak)
        except dist.ProcessFailedError:
            assert not os.path.exists("/dev/shm/" + open("name").read())
        block = SharedMemory(create=True, size=2)
        dist.spawn(write, (block,), nprocs=2)
        print(*block.buf, os.path.exists("/dev/shm/" + block.name))
        block.close()
        block.unlink()
        """,
        zmqdist=True,
    )
    result = box.python(script, env={"PYTHONWARNINGS": "ignore"})
    assert succeeds(result) == "7 7 True\n"


def test_a_function_may_use_whatever_its_script_has_and_keeps_pythons_flags(box):
    box.write("def triple(x): return 3 * x", "elsewhere/plugin.py")
    script = box.write(
        """
        import functools, importlib.util, multiprocessing, threading, typing, warnings

        spec = importlib.util.spec_from_file_location("plugin", "elsewhere/plugin.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        lock, Count = threading.Lock(), typing.NewType("Count", int)

        @functools.lru_cache(maxsize=50)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(value):
            return "other"

        kind.register(int, lambda value: "int")

        class Model:
            @functools.cached_property
            def size(self):
                return Count(4)

        def work():
            with lock:
                values = fibonacci(40), fibonacci.cache_info().maxsize, kind(1), Model().size
            flags = sys.flags.optimize, sys.flags.utf8_mode, sys._xoptions["mine"], sys.warnoptions
            warnings.simplefilter("ignore")  # about forking with threads
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return *values, plugin.triple(2), *pool.map(abs, [-5]), *flags

        print(*dist.launch(work, 1)[0])
        """,
        zmqdist=True,
    )
    printed = succeeds(box.python("-O", "-W", "error", "-X", "utf8", "-X", "mine=yes", script))
    assert printed == "102334155 50 int 4 6 5 1 1 yes ['error']\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_slow_reader_of_a_non_blocking_pipe_gets_every_line(box, unbuffered):
    script = box.write("for n in range(5000): print(n, 'x' * 100)")
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    job = box.start_job(1, script, stdout=theirs, env={"PYTHONUNBUFFERED": unbuffered})
    os.close(theirs)
    printed = b""
    with open(ours, "rb", buffering=0) as pipe:
        while data := pipe.read(20_000):
            printed += data
            time.sleep(0.005)
    assert finish(job).returncode == 0
    assert printed.decode().splitlines() == [f"[0] {n} {'x' * 100}" for n in range(5000)]


def test_helpers_that_inherit_the_jobs_variables_form_their_own_groups(box):
    box.write(
        """
        dist.init_process_group(rank=0, world_size=1)
        store = dist.api.groups.default_store()
        print(dist.all_gather_values(store.add("helpers", 1)))
        """,
        "helper.py",
        zmqdist=True,
    )
    script = box.write(
        "import subprocess; subprocess.run([sys.executable, 'helper.py'], check=True)"
    )
    assert sorted(succeeds(box.job(2, script)).splitlines()) == ["[0] [1]", "[1] [1]"]


def test_an_exit_handler_from_before_the_group_may_use_it(box):
    script = box.write(
        """
        import atexit

        @atexit.register
        def report():
            dist.all_reduce(total := np.ones(1))
            print(total[0])

        import numpy as np
        import zmqdist as dist

        dist.init_process_group()
        """
    )
    assert sorted(succeeds(box.job(2, script)).splitlines()) == ["[0] 2.0", "[1] 2.0"]
    assert box.leftovers() == []


def test_a_folder_or_a_zip_file_runs_as_under_python(box):
    box.write("import neighbour; print(__name__, sys.argv)", "app/__main__.py")
    box.write("", "app/neighbour.py")
    with zipfile.ZipFile(box.folder / "app.pyz", "w") as archive:
        for name in ("__main__.py", "neighbour.py"):
            archive.write(box.folder / "app" / name, name)
    for target in ("app/", "app.pyz"):
        assert succeeds(box.job(1, target, "x")) == "[0] " + box.python(target, "x").stdout
    assert "is a folder with no __main__.py" in box.job(1, ".").stderr


def test_a_users_own_shm_module_is_named(box):
    box.write("", "shm.py")
    result = box.python(
        box.write("import zmqdist.torch_backend; print('fine'); import zmqdist.rpc")
    )
    assert result.stdout == "fine\n"
    assert f"{box.folder / 'shm.py'} hides the package 'shm'" in result.stderr


def test_relative_paths_are_resolved_before_a_rank_changes_its_folder(box):
    (box.folder / "below").mkdir()
    script = box.write(
        """
        from zmqdist.host import folder
        os.chdir("below")
        dist.init_process_group()
        dist.barrier()
        print(folder.path())
        """,
        zmqdist=True,
    )
    env = {"ZMQDIST_RUNTIME_DIR": os.path.relpath(box.runtime, box.folder)}
    result = box.job(1, "--trace", "out/", script, env=env)
    assert result.stdout.startswith(f"[0] {box.runtime}/")
    assert "barrier" in (box.folder / "out/zmqdist-trace.json").read_text()
    assert os.listdir(box.folder / "below") == []


def test_under_gevent_jobs_and_asynchronous_work_run_and_rpc_and_pools_are_refused(box):
    pytest.importorskip("gevent")
    script = box.write(
        """
        from gevent import monkey

        monkey.patch_all()
        import numpy as np
        import zmqdist as dist
        from zmqdist.futures import ProcessPoolExecutor

        print(dist.launch(dist.get_rank, 2, timeout=30))
        dist.init_process_group(rank=0, world_size=1)
        received = dist.irecv(np.zeros(1), 0).get_future().then(lambda done: done.value()[0])
        dist.isend(np.ones(1), 0)
        print(received.wait())
        for start in (lambda: dist.rpc.init_rpc("worker"), ProcessPoolExecutor):
            try:
                start()
            except RuntimeError as error:
                print("patch_all" in str(error))
        """
    )
    assert succeeds(box.python(script)) == "[0, 1]\n[1.]\nTrue\nTrue\n"


@pytest.mark.parametrize(
    ("module", "setting"),
    [
        ("socket", "setdefaulttimeout(0.1)"),
        ("gevent.monkey", "patch_all(thread=0, select=0, subprocess=0, os=0, signal=0)"),
    ],
)
def test_ranks_and_workers_wait_for_tasks_whatever_sockets_do_by_default(box, module, setting):
    pytest.importorskip(module.partition(".")[0])
    script = box.write(
        f"""
        import {module}

        {module}.{setting}
        import os, time
        import zmqdist as dist
        from zmqdist.futures import ProcessPoolExecutor

        with dist.start(1) as ranks, ProcessPoolExecutor(1) as pool:
            time.sleep(0.2)
            arrays = [pool.shared_empty(1) for _ in range(300)]
            pids = {{pool.submit(lambda _: os.getpid(), arrays).result() for _ in range(10)}}
            print(ranks.run(lambda: 1), len(pids), pool.submit(os._exit, 3).exception())
        """
    )
    assert re.fullmatch(r"\[1] 1 the worker .* with code 3\n", succeeds(box.python(script)))


@pytest.mark.parametrize(
    "start",
    ["dist.launch(work, 1)[0]", "zmqdist.futures.ProcessPoolExecutor(1).submit(work).result()"],
)
@pytest.mark.parametrize("guard", ["True", "__name__ == '__main__'"])
def test_a_child_that_imports_the_script_again_does_not_start_the_job_again(box, start, guard):
    script = box.write(
        f"""
        import multiprocessing, os, zmqdist.futures

        assert len(os.environ.setdefault("DEPTH", "")) < 2
        os.environ["DEPTH"] += "x"

        def nothing():
            pass

        def work():
            (child := multiprocessing.get_context("spawn").Process(target=nothing)).start()
            child.join()
            return child.exitcode

        if {guard}:
            print({start})
        """,
        zmqdist=True,
    )
    result = box.python(script)
    assert result.stdout == ("1\n" if guard == "True" else "0\n")
    assert result.stderr.count("Put that code under") == (guard == "True")
