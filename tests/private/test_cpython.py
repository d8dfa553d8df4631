"""Each test fails if CPython changes a private part that we use."""

import abc
import enum
import importlib
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import reduction

import pytest

from shm.reentry import Section, is_held
from zmqdist.private import cpython


def output_of(*arguments, **keywords):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **keywords)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_lock_is_held_only_by_its_own_thread():
    lock = threading.RLock()
    with ThreadPoolExecutor(1) as other, lock:
        assert is_held(lock) is True and other.submit(is_held, lock).result() is False
    assert not is_held(lock)


def test_a_section_admits_several_threads_and_knows_of_each():
    section = Section()

    def visit():
        before = section.is_entered()
        with section.entered():
            return before, section.is_entered()

    with ThreadPoolExecutor(1) as other, section.entered():
        assert other.submit(visit).result(30) == (False, True)
        assert visit() == (True, True) and section.is_entered()
    assert not section.is_entered()


def test_a_lock_whose_holder_has_gone_can_be_freed():
    lock = threading.RLock()
    with ThreadPoolExecutor(1) as other:
        other.submit(lock.acquire).result()
    assert not lock.acquire(blocking=False)
    cpython.free_after_fork(lock)
    assert lock.acquire(blocking=False)


def test_a_future_that_was_left_locked_can_be_used_by_other_threads():
    future = Future()
    future._condition.acquire(), future._condition.acquire()
    with ThreadPoolExecutor(1) as other:
        other.submit(cpython.release_lock_of, future).result(30)
        completing = other.submit(future.set_result, 1)
        assert not future.done()
        cpython.release_lock_of(future)
        completing.result(30)
    assert future.result() == 1


def test_a_function_runs_before_threads_are_joined_and_before_exit_handlers():
    code = """
import atexit, threading
from zmqdist.private.cpython import before_joining_threads
called = threading.Event()
threading.Thread(target=lambda: print(called.wait(30))).start()
before_joining_threads(called.set)
atexit.register(print, "handler")
"""
    assert output_of("-c", code) == "True\nhandler\n"


@pytest.mark.parametrize("through_c", [False, True])
def test_a_thread_starts_either_way_and_its_frames_name_it(through_c):
    if through_c and sys.version_info >= (3, 13):
        pytest.skip("only Python 3.12 needs this")
    seen = []
    thread = threading.Thread(
        target=lambda: seen.extend([cpython.thread_being_started(), threading.current_thread()])
    )
    cpython.start_through_c(thread) if through_c else thread.start()
    thread.join()
    assert seen == [thread, thread]


def test_the_interpreters_flags_start_an_interpreter_like_it():
    show = "import sys; print(sys.flags, sys.warnoptions, sorted(sys._xoptions.items()))"
    again = f"""
import os, sys
from zmqdist.private.cpython import interpreter_flags
os.execv(sys.executable, [sys.executable, *interpreter_flags(), "-c", {show!r}])
"""
    flags = "-O", "-B", "-Werror::UserWarning", "-Xutf8", "-Xours=1"
    assert output_of(*flags, "-c", again) == output_of(*flags, "-c", show)


@pytest.mark.parametrize(
    "arguments", [("%(name)s", None, "%"), ("{name}", "%H", "{"), ("$name", None, "$")]
)
def test_a_formatter_gives_back_its_arguments(arguments):
    assert cpython.formatter_arguments(logging.Formatter(*arguments)) == arguments


def test_a_reducer_that_is_registered_is_found():
    kind = type("Kind", (), {})
    assert cpython.registered_reducer(kind) is None
    reduction.register(kind, repr)
    assert cpython.registered_reducer(kind) is repr


def test_only_a_lock_for_forked_children_is_unnamed():
    locks = [multiprocessing.get_context(method).Lock() for method in ("fork", "spawn")]
    assert [cpython.is_unnamed_lock(each) for each in (*locks, 1)] == [True, False, False]


def test_a_descriptor_is_handed_to_the_process_being_started():
    class Process:
        duplicate_for_child, DupFd = staticmethod(lambda fd: fd + 1), str

    cpython.set_process_being_started(Process())
    try:
        assert reduction.DupFd(4) == "5"
    finally:
        cpython.set_process_being_started(None)


def test_the_tracker_that_is_given_hears_of_resources():
    code = """
import os
from multiprocessing import resource_tracker
from zmqdist.private.cpython import is_tracker_running, use_tracker
ours, theirs = os.pipe()
print(is_tracker_running(), use_tracker(theirs), is_tracker_running())
resource_tracker.register("name", "semaphore")
print(resource_tracker.getfd() == theirs, b"REGISTER" in os.read(ours, 1000))
"""
    assert output_of("-c", code, timeout=60) == "False None True\nTrue True\n"


def test_a_rank_runs_a_module_as_python_does(tmp_path):
    (tmp_path / "program.py").write_text("""
import atexit, sys
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals(), __spec__.name, sys.argv))
""")
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
    plain = output_of("-m", "program", "x", **where)
    ranked = output_of("-m", "zmqdist", "run", "-n", "1", "-m", "program", "x", **where)
    assert plain.startswith("True program") and ranked.endswith(plain)


def test_what_classes_keep_to_themselves():
    (abstract := abc.ABCMeta("Abstract", (), {})).register(int)
    assert cpython.virtual_subclasses(abstract) == [int] and not cpython.virtual_subclasses(int)
    assert cpython.enum_data_type(enum.IntEnum("Number", "ONE")) is int


def test_a_module_is_being_imported_only_while_its_code_runs(tmp_path, monkeypatch):
    code = "from zmqdist.private import cpython; seen = cpython.is_being_imported(__spec__)"
    (tmp_path / "asks_about_itself.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("asks_about_itself")
    assert module.seen and not cpython.is_being_imported(module.__spec__)


def test_the_environment_is_copied_as_bytes():
    assert cpython.encoded_variables() == dict(os.environb)
