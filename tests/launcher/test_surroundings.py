"""Jobs under test runners and their fake clocks, and with any bytes in their names."""

import os

import pytest
import zmq

import zmqdist as dist
from tests.jobs import needs

ODD = os.fsdecode(b"\xff\xc3\xa9 %41\n")
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ANY_PATH_BINDS = zmq.pyzmq_version_info() >= (26, 4)
needs_recent_pyzmq = pytest.mark.skipif(not ANY_PATH_BINDS, reason="needs pyzmq 26.4")


@needs("freezegun")
def test_a_frozen_clock_stops_no_timeout_and_no_failure(box):
    text = """
        sys.modules["torch"] = None  # freezegun looks at every name in zmqdist, which would load it
        import freezegun, pytest
        from zmqdist.elastic.utils.store import barrier

        def fail():
            time.sleep(100) if dist.get_rank() else os._exit(3)

        with freezegun.freeze_time("2020-01-01"):
            with pytest.raises(dist.ProcessFailedError, match="rank 0 exited with code 3"):
                dist.launch(fail, 2)
            with pytest.raises(dist.DistTimeoutError):
                dist.launch(time.sleep, 1, (100,), timeout=0.01)
            master = dist.TCPStore("127.0.0.1", 0, is_master=True)
            for store in (master, dist.HashStore(), dist.FileStore("store")):
                with pytest.raises(dist.DistStoreError, match="timeout"):
                    barrier(store, 2, "gate", 0.01)
            with pytest.raises(dist.DistTimeoutError):
                dist.init_process_group(store=master, rank=0, world_size=2, timeout=0.01)
            with pytest.raises(dist.DistNetworkError):
                dist.ZmqStore("ipc://nobody", timeout=0.01)
        """
    result = box.python(box.write(text, zmqdist=True))
    assert (result.returncode, result.stderr) == (0, "")


def test_functions_come_from_test_modules_that_pytest_has_loaded_by_path(box):
    text = """
        class Answer(int):
            pass

        def work():
            return Answer(7)

        def test_it():
            assert [type(each) for each in dist.launch(work, 1)] == [Answer]
        """
    name = box.write(text, "checks/unit/test_one.py", zmqdist=True)
    code = "import sys, pytest; sys.path.remove(''); sys.exit(pytest.main())"
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = box.python("-c", code, "--import-mode=importlib", name, env=env)
    assert "1 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("locale", [{}, pytest.param(ASCII_LOCALE, marks=pytest.mark.slow)])
@needs_recent_pyzmq
def test_paths_arguments_and_variables_may_hold_any_bytes(box, locale):
    text = """
        from urllib.parse import quote
        from zmqdist import rpc

        odd = sys.argv[1]
        assert os.fsencode(odd) == b"\\xff\\xc3\\xa9 %41\\n" and os.environ["MINE"] == odd
        runtime = os.environ["ZMQDIST_RUNTIME_DIR"]
        urls = ["env://", f"ipc://{runtime}/socket", f"file://{quote(os.fsencode(runtime))}/file"]
        for url in urls:
            dist.init_process_group(init_method=url, shm_threshold=100)
            assert dist.all_gather_values(odd) == [odd, odd]
            assert os.path.exists(f"{runtime}/file") == url.startswith("file")
            dist.barrier()
            dist.destroy_process_group()
        rpc.init_rpc(f"worker{RANK}")
        assert rpc.rpc_sync(1 - RANK, str, (odd,)) == odd
        assert rpc.rpc_async(1 - RANK, str, (odd,)).wait() == odd
        rpc.shutdown()
        """
    (runtime := box.runtime / f"{ODD}x").mkdir()
    env = dict.fromkeys(("MINE", ODD, "ZMQDIST_HOST_ID", "MASTER_ADDR", "MASTER_PORT"), ODD)
    env |= locale | {"ZMQDIST_RUNTIME_DIR": str(runtime)}
    options = ("--trace", f"{ODD}.json", "--log-dir", f"{ODD}logs", "--rdzv-id", ODD)
    script = box.write(text, f"{ODD}/{ODD}.py", zmqdist=True)
    result = box.job(2, *options, script, ODD, env=env)
    assert result.returncode == 0, result.stderr
    assert (box.folder / f"{ODD}.json").exists()


def test_a_job_without_a_launcher_may_be_named_by_any_bytes(box, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", ODD)
    monkeypatch.setenv("MASTER_PORT", "1")
    with pytest.raises(dist.DistTimeoutError, match="rank 1 did not arrive"):
        dist.init_process_group(rank=0, world_size=2, timeout=0.01)


@pytest.mark.skipif(zmq.pyzmq_version_info() >= (26,), reason="needs pyzmq 25")
def test_an_old_pyzmq_is_named_when_it_refuses_a_path(box):
    with pytest.raises(dist.DistNetworkError, match="pyzmq 25.* valid UTF-8; upgrade"):
        dist.ZmqStore(f"ipc://{box.runtime}/{ODD}x", is_master=True)


@needs_recent_pyzmq
def test_errors_can_name_a_path_with_any_bytes(box, monkeypatch):
    (runtime := box.runtime / f"{ODD}x").mkdir()
    monkeypatch.setenv("ZMQDIST_RUNTIME_DIR", str(runtime))
    with dist.ZmqStore(f"ipc://{runtime}/socket", is_master=True) as master:
        with monkeypatch.context() as patch, pytest.raises(dist.DistError, match="open files"):
            patch.setattr("zmqdist.wire.req_client.require_descriptors", lambda: None)
            patch.setattr("zmqdist.host.descriptors._RESERVE", 2**40)
            dist.ZmqStore(master.endpoint, timeout=20)
        with pytest.raises(dist.DistNetworkError, match="no zmqdist store answers"):
            dist.ZmqStore(f"ipc://{runtime}/nobody", timeout=0.01)
        (runtime / "socket").unlink()
        with pytest.raises(dist.DistNetworkError, match="has been removed"):
            dist.ZmqStore(master.endpoint, timeout=0.01)


def test_info_can_name_a_path_with_any_bytes(box):
    (runtime := box.runtime / f"{ODD}x").mkdir()
    env = {"ZMQDIST_RUNTIME_DIR": str(runtime), "PYTHONIOENCODING": "utf-8:strict"}
    env["ZMQDIST_SHM_THRESHOLD"] = "1 TiB"  # so that it need not start a job
    result = box.python("-m", "zmqdist", "info", env=env, errors="surrogateescape")
    assert (result.returncode, str(runtime) in result.stdout) == (0, True), result.stderr
