import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import zmqdist as dist
from zmqdist.diagnostics import trace

SCRIPT = """
import os, signal, sys, time, numpy, zmqdist as dist
dist.init_process_group()
rank, odd = dist.get_rank(), dist.new_group([0, 2], group_desc='a "quoted" \\n], "summary": name')
for size in (4, 100_000):
    time.sleep(0.4 * (rank == 2))
    dist.all_reduce(numpy.ones(size, "uint8"))
if rank != 1:
    dist.barrier(odd)
    dist.recv(numpy.ones(3), 2) if rank == 0 else dist.send(numpy.ones(3), 0)
dist.rpc.init_rpc(f"w{rank}")
dist.rpc.rpc_sync(1, len, (numpy.ones(2**20, "uint8"),))
dist.rpc.shutdown()
if sys.argv[1:] and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
"""


def traced(tmp_path, *arguments, trace="the trace.json"):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "zmqdist", "run", "-n", "3", "--trace", trace, "script.py"]
    return subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)


def events_of(path, rank, name):
    events = json.loads(path.read_text())["traceEvents"]
    return [e["args"] for e in events if (e.get("pid"), e["name"]) == (rank, name) and "args" in e]


def test_one_file_shows_sizes_transports_waits_and_the_straggler(tmp_path):
    path = tmp_path / "the trace.json"
    for _ in range(2):  # the second job starts the file afresh
        done = traced(tmp_path)
    assert done.returncode == 0 and "straggler is rank 2" in done.stderr
    assert json.loads(path.read_text())["summary"]["straggler"] == 2
    for rank in range(3):
        calls = events_of(path, rank, "all_reduce")
        assert [(c["bytes"], c["transport"]) for c in calls] == [
            (4, "mailbox"),
            (100_000, "segment"),
        ]
        assert rank == 2 or all(call["waited_us"]["rank 2"] > 100_000 for call in calls)
        (call,) = events_of(path, rank, "rpc len")
        assert (
            call["transport"] == "segment"
            and call["bytes"] > 2**20
            and "rank 1" in call["waited_us"]
        )
    (received,) = events_of(path, 0, "recv")
    assert (received["bytes"], list(received["waited_us"])) == (24, ["rank 2"])
    assert "quoted" in events_of(path, 0, "barrier")[0]["group"]


def test_the_survivors_of_a_crash_keep_what_they_saw(tmp_path):
    assert traced(tmp_path, "crash").returncode == 128 + 9
    for rank in (0, 2):
        assert len(events_of(tmp_path / "the trace.json", rank, "all_reduce")) == 2
        last = events_of(tmp_path / "the trace.json", rank, "barrier")[-1]
        assert "PeerFailedError" in last["error"] and "rank 1" in last["error"]


@pytest.mark.parametrize(
    ("trace", "problem"), [("script.py", "left alone"), ("no/such", "cannot write")]
)
def test_a_file_that_cannot_be_the_trace_is_refused_and_kept(tmp_path, trace, problem):
    done = traced(tmp_path, trace=trace)
    assert done.returncode == 2 and problem in done.stderr
    assert (tmp_path / "script.py").read_text() == SCRIPT


def test_the_variable_alone_is_enough_and_memory_stays_bounded(tmp_path, monkeypatch):
    def work():

        most = 0
        for _ in range(5000):
            dist.all_reduce(np.ones(1))
            most = max(most, len(trace.current()._events))
        return most

    monkeypatch.setenv("ZMQDIST_TRACE", os.fspath(tmp_path / "t.json"))
    assert max(dist.launch(work, 2)) <= 1000
    assert len(events_of(tmp_path / "t.json", 1, "all_reduce")) == 5000


def test_an_rpc_shows_its_reply_or_its_error(tmp_path, monkeypatch):
    def work():
        rpc = dist.rpc
        rpc.init_rpc("solo")
        for call in (rpc.rpc_sync, lambda *args, **more: rpc.rpc_async(*args, **more).wait()):
            call(0, np.ones, (10**6,))
            with pytest.raises(ZeroDivisionError):
                call(0, divmod, (1, 0))
            with pytest.raises(dist.DistTimeoutError):
                call(0, time.sleep, (0.3,), timeout=0.05)
        time.sleep(0.4)  # for the late replies
        rpc.shutdown()

    monkeypatch.setenv("ZMQDIST_TRACE", os.fspath(path := tmp_path / "t.json"))
    dist.launch(work, 1)
    replies = events_of(path, 0, "rpc ones")
    assert [(r["reply_bytes"] // 10**6, r["reply_transport"]) for r in replies] == [
        (8, "segment")
    ] * 2
    for name, error in (("divmod", "ZeroDivisionError"), ("sleep", "DistTimeoutError")):
        assert [e["error"].split(":")[0] for e in events_of(path, 0, f"rpc {name}")] == [error] * 2


def test_a_traced_call_keeps_its_own_timeout(tmp_path, monkeypatch):
    def work():
        if dist.get_rank():
            time.sleep(1)
            return
        with pytest.raises(dist.DistTimeoutError):
            dist.barrier(timeout=0.1)

    monkeypatch.setenv("ZMQDIST_TRACE", os.fspath(tmp_path / "t.json"))
    dist.launch(work, 2)


@pytest.mark.parametrize("text", ["0", " False ", "off", "no"])
def test_a_value_that_means_no_makes_no_trace(text, monkeypatch):
    monkeypatch.setenv("ZMQDIST_TRACE", text)
    assert trace.current() is None


def test_a_process_that_holds_the_traces_lock_blocks_no_call(tmp_path):
    opened = trace.Trace(os.fspath(path := tmp_path / "t.json"))
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'r+'), 2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold, path], **pipes) as holder:
        holder.stdout.readline()
        for _ in range(3000):
            opened.record(0, "barrier", time.monotonic_ns(), {}, {})
        assert events_of(path, 0, "barrier") == []
        holder.communicate(b"\n")
    opened.flush()
    assert len(events_of(path, 0, "barrier")) == 3000
