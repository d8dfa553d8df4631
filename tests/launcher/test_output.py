import contextlib
import io
import itertools

from hypothesis import given
from hypothesis import strategies as st

from zmqdist.launcher.output import Tagger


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
