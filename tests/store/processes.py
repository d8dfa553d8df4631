"""Plain Python processes and threads, with no launcher between them and the test."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap

PRELUDE = "import os, signal, sys, time\nimport zmqdist as dist\n"


class Script:
    """`values` become its global variables."""

    def __init__(self, code, env=None, **values):
        names = "".join(f"{name} = {value!r}\n" for name, value in values.items())
        self._errors = tempfile.TemporaryFile("a+")  # noqa: SIM115 (a pipe could fill up)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-Werror", "-c", PRELUDE + names + textwrap.dedent(code)],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.errors()
        return line.strip()

    def errors(self):
        self._errors.seek(0)
        return self._errors.read()

    def proceed(self):
        """Answer its `input()`."""
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self):
        """The rest of its output. It must end well and quietly."""
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert (self.process.wait(), self.errors()) == (0, ""), self.errors()
        return output.strip()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        with self.process, self._errors:
            self.process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
