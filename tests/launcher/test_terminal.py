"""Jobs on a real terminal: prompts, progress bars, debuggers and Ctrl-C."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import termios

import pytest

from tests.polling import eventually


class Session:
    """`zmqdist run` in the foreground of a terminal with 120 columns."""

    def __init__(self, box, size, *arguments):
        self.fd, theirs = os.openpty()
        self.resize(120)
        self.shown = ""
        self._seen = 0
        self.process = box.start_job(
            size,
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(theirs)

    def resize(self, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HHHH", 30, columns, 0, 0))

    def expect(self, text):
        try:
            eventually(lambda: text in self._read()[self._seen :])
        except AssertionError:
            pytest.fail(f"{text!r} is not in {self.shown[self._seen :]!r}")
        self._seen = self.shown.index(text, self._seen) + len(text)

    def type(self, text):
        os.write(self.fd, text.encode())

    def finish(self):
        eventually(lambda: self._read() is not None and self.process.poll() is not None)
        self._read()
        return self.process.returncode

    def _read(self):
        with contextlib.suppress(OSError):
            while select.select([self.fd], [], [], 0)[0]:
                self.shown += os.read(self.fd, 2**16).decode().replace("\r\n", "\n")
        return self.shown


@pytest.fixture
def session(box):
    with contextlib.ExitStack() as stack:

        def start(size, script, *options):
            started = Session(box, size, *options, box.write(script, "é.py", zmqdist=True))
            stack.callback(os.close, started.fd)
            return started

        yield start


def test_prompts_and_progress_show_at_once_on_a_terminal_of_the_right_width(session):
    job = session(
        1,
        """
        print(sys.stdout.isatty(), os.get_terminal_size(2).columns)
        size = input("size? ")
        for step in ("10%", "20%"):
            print("\\r" + step, end="", file=sys.stderr)
            sys.stdin.readline()
        print("\\n" + size, os.get_terminal_size(1).columns)
        """,
    )
    job.expect("[0] True 116\n[0] size? ")
    job.type("7\n")
    job.expect("[0] 10%")
    job.resize(60)
    job.type("\n")
    job.expect("\r[0] 20%")
    job.type("\n")
    job.expect("[0] 7 56\n")
    assert job.finish() == 0


def test_another_ranks_line_does_not_run_into_an_unfinished_one(session):
    script = """
        dist.init_process_group()
        if RANK == 0:
            print("working... ", end="")
            sys.stdin.read(1)
        dist.barrier()
        if RANK == 1:
            print("hello")
        """
    job = session(2, script, "--no-tags")
    job.expect("working... ")
    job.type("x\x04")
    assert (job.finish(), job.shown) == (0, "working... x\nhello\n")


@pytest.mark.parametrize("call", ["dist.breakpoint(1)", "RANK and breakpoint()"])
def test_any_rank_can_be_debugged_while_the_others_wait(session, call):
    script = f"""
        dist.init_process_group()
        secret = 41 + RANK
        dist.breakpoint(skip=1)
        {call}
        dist.barrier()
        print("went on with", secret)
        """
    job = session(2, script)
    job.expect("(Pdb) ")
    job.type("secret += 100\n")
    job.expect("(Pdb) ")
    assert "went on" not in job.shown and "é.py" in job.shown
    job.type("c\n")
    assert job.finish() == 0
    assert "[0] went on with 41" in job.shown and "went on with 142" in job.shown


def test_a_breakpoint_without_any_input_says_so(box):
    result = box.job(2, box.write("RANK and breakpoint()\npass"))
    assert "a breakpoint needs input" in result.stderr and result.returncode == 1


def test_ctrl_c_says_where_each_rank_was_and_the_terminal_keeps_its_echo(session):
    script = """
        import tty
        dist.init_process_group()
        if RANK == 0:
            tty.setcbreak(0)
        dist.barrier()
        if RANK == 2:
            time.sleep(0.3); print("ready"); time.sleep(100)
        dist.recv_value(2)
        """
    job = session(3, script)
    job.expect("ready")
    job.type("\x03")
    assert job.finish() == 128 + signal.SIGINT
    first, second = job.shown.partition("interrupted here:\n")[2].splitlines()
    assert first.startswith("  ranks 0 and 1: /") and first.endswith("/é.py:13, in recv_value")
    assert second.startswith("  rank 2: /") and second.endswith("/é.py:12")
    assert termios.tcgetattr(job.fd)[3] & termios.ECHO
