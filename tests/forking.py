"""Running a test's code in a forked child."""

import contextlib
import os
import signal
import threading
import traceback
import warnings


def in_a_child(function, *args):
    """Fails if the function raises there, or hangs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            function(*args)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0, "the child hung" if code == -signal.SIGALRM else f"the child gave {code}"


@contextlib.contextmanager
def held_by_another_thread(lock):
    """`lock` may be any context manager."""
    held, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()
