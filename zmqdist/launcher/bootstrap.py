"""What a rank runs first. It is started by path and uses only the standard library until the
user's code has had its chance to set environment variables.

    bootstrap.py LIFELINE_FD CHANNEL_FD ERROR_CODE KIND [TARGET [ARGS ...]]

The kind is `script`, `module`, `command` (any executable) or `tasks`. With `tasks`, the `serve`
function of the target module takes over; that is worker.py unless given.

The channel is a socket to the launcher. A report on it is a length and a marshalled tuple:

    ("stacks", fd)      signals make this rank write its stacks to that file; see stacks.py
    ("started",)        a task from `Ranks.run` has been unpickled, and SIGINT would interrupt it
    ("kept", ...)       the globals that tasks have assigned, and the code that they have kept
    ("result", pickle)  a task has returned
    ("batch", seconds)  a pool's worker has finished with a batch of tasks
    ("raised", ...)     a task has raised, and the rank stays for the next one
    ("failure", ...)    the rank is about to exit with an error

The last two go on with the time, the exit code, the traceback, the ranks whose failure caused this
one, and the pickled exception.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import importlib
import marshal
import os
import signal
import sys
import termios
import time
import types


def main() -> None:
    lifeline, channel, error_code, kind, *arguments = sys.argv[1:]
    _tie_to_launcher(int(lifeline))
    os.set_inheritable(int(channel), False)
    if kind == "command":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores these two for itself
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execvp(arguments[0], arguments)
    rank = os.getpid()

    def report(*message: object) -> None:
        if os.getpid() == rank:  # not in a child that the user's code has forked
            data = marshal.dumps(message)  # type: ignore[arg-type]
            unsent = memoryview(len(data).to_bytes(8, "little") + data)
            while unsent:
                unsent = unsent[os.write(int(channel), unsent) :]

    def report_error(event: str, error: BaseException, code: int = 1) -> None:
        now = _now()
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            sys.stdout.flush()
        worker = sys.modules.get("zmqdist.launcher.worker") if kind == "tasks" else None
        pickled = worker.pickle_exception(error) if worker else None
        report(event, now, code, _traceback(error), _blamed(error), pickled)

    # conda's builds of Python lack `os.memfd_create`. The flag is MFD_CLOEXEC.
    if (stacks := ctypes.CDLL(None).memfd_create(b"zmqdist-stacks", 1)) >= 0:
        faulthandler.register(signal.SIGURG, stacks, all_threads=False)
        faulthandler.register(signal.SIGRTMIN + 1, stacks)
        report("stacks", stacks)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _breakpoint
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if kind == "tasks":
            _adopt_launchers_settings(int(channel))
            module = importlib.import_module(*arguments or ["zmqdist.launcher.worker"])
            module.serve(int(channel), report, report_error)
        else:
            sys.argv = arguments
            _run_program(kind, arguments[0])
    except SystemExit as stop:
        code = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
        if code:
            report("failure", _now(), code, "", _blamed(stop), None)
        raise
    except BaseException as error:
        if os.getpid() != rank:
            raise
        code = int(error_code)
        if isinstance(error, KeyboardInterrupt) and code == 1:
            code = 128 + signal.SIGINT
        report_error("failure", error, code)
        sys.last_value = error  # as after any uncaught exception; open groups look at it
        hook_home = str(getattr(sys.excepthook, "__module__", ""))
        if hook_home != "sys" and not hook_home.startswith("torch."):  # those only print it again
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(code)


def _tie_to_launcher(lifeline: int) -> None:
    """Have the kernel kill this rank and its children when its lifeline is hung up.

    That works whatever the rank is doing, and needs no thread.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        with contextlib.suppress(ConnectionResetError):
            os.read(lifeline, 1)
        os._exit(1)  # the launcher has gone already
    try:  # give up the terminal, which would stop a process outside its foreground for reading
        with open("/dev/tty", "rb", buffering=0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)
    except OSError:
        pass


def _now() -> float:
    """As `zmqdist.base.clock.monotonic`, since the program may have frozen `time.monotonic`."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _breakpoint(*_: object, **__: object) -> None:
    """The built-in `breakpoint`, made to work on every rank."""
    from zmqdist.diagnostics.debugger import Debugger

    Debugger().set_trace(sys._getframe(1))


def _run_program(kind: str, target: str) -> None:
    """As `python` itself would."""
    is_archive = kind == "script" and (os.path.isdir(target) or _is_zip_file(target))
    if is_archive:
        sys.path.insert(0, os.path.abspath(target))
    elif not _has_safe_path():
        home = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))
        sys.path.insert(0, home)
    if kind == "module" or is_archive:
        import runpy

        # `python -m` calls this private function. `run_module` would run the code in a temporary
        # `__main__`, which exit handlers and other threads would find replaced.
        name = "__main__" if is_archive else target
        runpy._run_module_as_main(name, not is_archive)  # type: ignore[attr-defined]
        return
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = os.path.abspath(target)
    namespace["__builtins__"] = sys.modules["builtins"]
    with open(target, "rb") as file:
        code = compile(file.read(), namespace["__file__"], "exec")
    exec(code, namespace)


def _is_zip_file(path: str) -> bool:
    import zipimport

    try:
        zipimport.zipimporter(path)
    except zipimport.ZipImportError:
        return False
    return True


def _has_safe_path() -> bool:
    return bool(getattr(sys.flags, "safe_path", sys.flags.isolated))


def _adopt_launchers_settings(channel: int) -> None:
    """This comes before any import of zmqdist, which may be found only on the launcher's path."""
    length, data = int.from_bytes(os.read(channel, 8), "little"), b""
    while len(data) < length and (more := os.read(channel, length - len(data))):
        data += more
    sys.path[:], sys.argv, sys.orig_argv = marshal.loads(data)


def _traceback(error: BaseException) -> str:
    import traceback

    frames, here = error.__traceback__, os.path.dirname(__file__)
    while frames and frames.tb_frame.f_code.co_filename.startswith((here, "<frozen runpy")):
        frames = frames.tb_next
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except Exception:  # one of the exception's own methods has failed
        return "".join(traceback.format_tb(frames)) + type(error).__name__


def _blamed(error: BaseException | None) -> list[int]:
    for _ in range(100):  # a chain of causes may be a loop
        if error is None:
            break
        if type(error).__name__ == "PeerFailedError":
            return [int(rank) for rank in getattr(error, "ranks", ())]
        error = error.__cause__ or error.__context__
    return []


if __name__ == "__main__":
    if not _has_safe_path():
        del sys.path[0]  # this file's folder, before anything is imported from it by mistake
    _keep_alive = sys.modules["__main__"]
    main()
