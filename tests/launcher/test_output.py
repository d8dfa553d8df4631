import contextlib
import io
import itertools
import math
import os
import select
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from zmqdist.launcher.output import Console, Tagger


@given(st.text("aé \r\n", max_size=20), st.lists(st.integers(0, 40), max_size=6))
def test_lines_are_the_same_however_the_bytes_are_cut(text, cuts):
    data, edges = text.encode(), [0, *sorted(cuts), 40]
    with contextlib.redirect_stdout(io.StringIO(newline="")) as out:
        tagger = Tagger(3, "stdout")
        for start, end in itertools.pairwise(edges):
            tagger.feed(data[start:end])
        tagger.finish()
    whole = text if text.endswith("\n") or not text else text + "\n"
    assert out.getvalue() == "".join(f"[3] {line}" for line in whole.splitlines(keepends=True))


def read_until(pipe, ending):
    data = b""
    while not data.endswith(ending):
        assert select.select([pipe], [], [], 30)[0], data
        more = os.read(pipe.fileno(), 99)
        assert more, data
        data += more
    return data


def test_a_prompt_and_a_progress_bar_show_through_pipes(box):
    script = box.write('sys.stderr.write("\\r10%"); print(input("size? "))')
    job = box.start_job(1, script, stdin=subprocess.PIPE)
    assert read_until(job.stdout, b"? ") == b"[0] size? "
    assert read_until(job.stderr, b"%") == b"[0] \r[0] 10%"
    assert job.communicate("7\n", 60) == ("7\n", "\n")


def test_in_a_pipe_a_line_that_another_has_cut_short_is_written_whole_in_the_end():
    reader, writer = os.pipe()
    with open(writer, "w") as out, contextlib.redirect_stdout(out):
        console = Console()
        first, second = (Tagger(rank, "stdout", console) for rank in range(2))
        first.feed(b"loss: ")
        first.show_if_paused(math.inf)
        second.feed(b"hello\n")
        first.feed(b"0.")
        first.show_if_paused(math.inf)
        first.feed(b"5\nnext\n")
    with open(reader) as pipe:
        assert pipe.read() == "[0] loss: \n[1] hello\n[0] 0.\n[0] loss: 0.5\n[0] next\n"


def test_a_file_gets_whole_lines_only(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with open(tmp_path / "log", "w") as out, contextlib.redirect_stdout(out):
        tagger = Tagger(0, "stdout")
        tagger.feed(b"loss: ")
        tagger.show_if_paused(math.inf)
    assert (tmp_path / "log").read_text() == ""
