"""`zmqdist info` and `zmqdist bench`; tests/launcher has `zmqdist run`."""

import re

import pytest

import shm
import zmqdist as dist
from tests.jobs import needs
from zmqdist.cli import main


def test_info_shows_the_table_that_the_settings_give(capsys, monkeypatch):
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", " 64 kib")
    assert main(["info", "-n", "2"]) == 0
    printed = capsys.readouterr().out
    assert dist.__version__ in printed and shm.vector_level() in printed
    assert re.search(r"zmq +below 64 KiB\n +mailbox +never\n +segment +from 64 KiB", printed)


def test_info_advises_on_what_is_short_or_misspelt(capsys, monkeypatch):
    monkeypatch.setattr(shm, "free_bytes", lambda: 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    monkeypatch.setenv("ZMQDIST_SHM_TRESHOLD", "1")
    assert main(["info", "-n", "4"]) == 0
    printed = capsys.readouterr().out
    for advice in ("every size", "--shm-size", "4 ranks on 1 cores", "mean ZMQDIST_SHM_THRESHOLD"):
        assert advice in printed


def test_a_bad_setting_is_named_without_a_traceback(capsys, monkeypatch):
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", "lots")
    assert main(["info"]) == 2
    assert "ZMQDIST_SHM_THRESHOLD must be a size" in capsys.readouterr().err


def test_a_misspelt_variable_warns_when_a_group_forms(monkeypatch):
    monkeypatch.setenv("ZMQDIST_TRAEC", "trace.json")
    with pytest.warns(UserWarning, match="did you mean ZMQDIST_TRACE"):
        dist.destroy_process_group(dist.ProcessGroup(dist.HashStore(), 0, 1))


def test_bench_prints_a_row_for_each_size(capsys):
    assert main(["bench", "-n", "2"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[-1] for row in rows] == ["mailbox"] * 2 + ["segment"] * 3
    assert all(float(cell.replace(",", "")) > 0 for row in rows for cell in row[3:6])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("run --trac t.json a.py", "did you mean --trace?"),
        ("run --keepgoing a.py", "did you mean --keep-going?"),
        ("info --nproc=2", "did you mean --nprocs?"),
        ("run -np 2 python a.py", "leave that word out"),
        ("run --nproc-per-node=999 a.py", "from 1 to 512"),
    ],
)
def test_a_slip_on_the_command_line_gets_advice(capsys, words, advice):
    assert main(words.split()) == 2
    assert advice in capsys.readouterr().err


@needs("matplotlib")
@pytest.mark.slow
def test_bench_gives_a_scaling_table_and_a_plot(tmp_path, capfd):
    assert main(["bench", "-n", "3", "--scaling", str(plot := tmp_path / "plot.svg")]) == 0
    rows = [line.split() for line in capfd.readouterr().out.splitlines()[2:4]]
    assert [(row[0], len(row)) for row in rows] == [("2", 5), ("3", 5)]
    assert "all_reduce 16 MiB" in plot.read_text()
