"""What a rank runs first. It is started by path and uses only the standard library until the
user's code has had its chance to set environment variables.

    bootstrap.py LIFELINE_FD REPORT_FD ERROR_CODE (script PATH | module NAME | task FD) [ARGS ...]

Reports go to the launcher as lengths and marshalled tuples: ("result", pickle), or
("failure", time, exit code, traceback, the ranks whose failure caused it).
"""

import contextlib
import fcntl
import marshal
import os
import select
import signal
import sys
import termios
import time
import types


def main() -> None:
    lifeline, reports, error_code, kind, target, *arguments = sys.argv[1:]
    _tie_to_launcher(int(lifeline))
    os.set_inheritable(int(reports), False)
    rank = os.getpid()

    def report(*message: object) -> None:
        if os.getpid() == rank:  # not in a child that the user's code has forked
            data = marshal.dumps(message)  # type: ignore[arg-type]
            with open(int(reports), "wb", closefd=False) as pipe:
                pipe.write(len(data).to_bytes(8, "little"))
                pipe.write(data)

    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [target, *arguments]
    try:
        if kind == "task":
            report("result", _run_task(int(target)))
        else:
            _run_program(kind, target)
    except SystemExit as stop:
        code = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
        if code:
            report("failure", time.monotonic(), code, "", _blamed(stop))
        raise
    except BaseException as error:
        if os.getpid() != rank:
            raise
        now, code = time.monotonic(), int(error_code)
        if isinstance(error, KeyboardInterrupt) and code == 1:
            code = 128 + signal.SIGINT
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            sys.stdout.flush()
        report("failure", now, code, _traceback(error), _blamed(error))
        sys.last_value = error  # as after any uncaught exception; open groups look at it
        hook_home = str(getattr(sys.excepthook, "__module__", ""))
        if hook_home != "sys" and not hook_home.startswith("torch."):  # those only print it again
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(code)


def _tie_to_launcher(lifeline: int) -> None:
    """Have the kernel kill this rank and its children when the launcher's end of a pipe closes.

    That works whatever the rank is doing, and needs no thread.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watcher = select.poll()
    watcher.register(lifeline)
    if watcher.poll(0):  # it has closed already
        os._exit(1)
    try:  # give up the terminal, which would stop a process outside its foreground for reading
        with open("/dev/tty", "rb", buffering=0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)
    except OSError:
        pass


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


def _run_task(fd: int) -> bytes:
    import mmap

    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as file:
        sys.path[:], sys.argv, task = marshal.loads(file)
    os.close(fd)
    from zmqdist.launcher.task import run

    return run(task)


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
