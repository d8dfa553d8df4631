"""`zmqdist run`: what the ranks get, and what comes back."""

import json
import os
import re
import subprocess

import pytest

from tests.failures.sandbox import finish
from zmqdist.cli import main

CORES = sorted(os.sched_getaffinity(0))


def answers(result):
    """Each rank's one line of JSON, in rank order."""
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads(line.split(" ", 1)[1]) for line in sorted(result.stdout.splitlines())]


def test_a_script_runs_as_under_python_and_its_arguments_stay_text(box):
    arguments = ["two words", "$HOME", "; touch made", "`touch made`", "*", "", "-n", "--", "-h"]
    box.write("NAME = 'beside'", "my folder/neighbour.py")
    script = box.write(
        """
        import json, pickle, neighbour
        class Mine: pass
        pickle.loads(pickle.dumps(Mine()))
        print(json.dumps([sys.argv, __name__, __file__, sys.path, neighbour.NAME]))
        """,
        "my folder/the script.py",
    )
    alone = json.loads(box.python(script, *arguments).stdout)
    assert alone[0] == [script, *arguments]
    assert answers(box.job(2, script, *arguments)) == [alone, alone]
    assert not (box.folder / "made").exists()


def test_a_module_runs_as_under_python_dash_m(box):
    box.write("NAME = 'sibling'", "package/__init__.py")
    text = "import json; from . import NAME; print(json.dumps([sys.argv, __name__, NAME]))"
    box.write(text, "package/__main__.py")
    alone = json.loads(box.python("-m", "package", "-m", "a b").stdout)
    assert answers(box.job(2, "-m", "package", "-m", "a b")) == [alone, alone]


@pytest.mark.parametrize("threads", [None, "", "7"])
def test_each_rank_gets_its_numbers_and_a_share_of_the_threads(box, monkeypatch, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    env = {"MINE": "a b", "RANK": "9"} | ({} if threads is None else {"OMP_NUM_THREADS": threads})
    script = box.write("import json; print(json.dumps(dict(os.environ)))")
    for size in (1, 3):
        ranks = answers(box.job(size, script, env=env))
        assert len({(rank["MASTER_ADDR"], int(rank["MASTER_PORT"])) for rank in ranks}) == 1
        for number, rank in zip(range(size), ranks, strict=True):
            assert rank["RANK"] == rank["LOCAL_RANK"] == str(number)
            assert rank["WORLD_SIZE"] == rank["LOCAL_WORLD_SIZE"] == str(size)
            assert rank["OMP_NUM_THREADS"] == (threads or str(max(1, len(CORES) // size)))
            assert rank["MINE"] == "a b"


def test_only_pin_divides_the_cores(box):
    script = box.write("print(sorted(os.sched_getaffinity(0)))")
    assert answers(box.job(2, script)) == [CORES, CORES]
    first, second = answers(box.job(2, "--pin", script))
    assert first + second == (CORES if len(CORES) > 1 else CORES * 2)


def test_only_rank_0_reads_the_standard_input(box):
    job = box.start_job(2, box.write("print([len(sys.stdin.read())])"), stdin=subprocess.PIPE)
    assert sorted(job.communicate("hello", 60)[0].splitlines()) == ["[0] [5]", "[1] [0]"]


def test_lines_written_in_pieces_come_out_whole_and_so_does_each_traceback(box):
    script = box.write(
        """
        for line in range(3):
            for piece in range(20):
                os.write(1, str(RANK).encode() * 5000)
            os.write(1, b"\\n")
        os.write(1, b"unfinished")
        open(f"ready-{RANK}", "w").close()
        while not all(os.path.exists(f"ready-{rank}") for rank in range(4)):
            time.sleep(0.005)
        raise KeyError(f"from {RANK}")
        """
    )
    result = box.job(4, script)
    lines = [f"[{r}] {text}" for r in range(4) for text in [str(r) * 100_000] * 3 + ["unfinished"]]
    assert sorted(result.stdout.splitlines()) == lines
    tracebacks = re.findall(
        r"^(\[\d\] |)Traceback.*\n\1  File .*script.py.*\n(?:\1    .*\n)+\1KeyError: 'from (\d)'",
        result.stderr,
        re.MULTILINE,
    )
    assert sorted(rank for _, rank in tracebacks) == list("0123"), result.stderr
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with code 3"),
        ("sys.exit(-1)", 255, "rank 1 exited with code 255"),
        ("sys.exit('bad input')", 1, "[1] bad input"),
        ("os._exit(4)", 4, "rank 1 exited with code 4"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 was killed by SIGKILL"),
        ("sys.stdout.close(); 1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_a_ranks_failure_is_the_jobs_exit_status(box, ending, status, message):
    result = box.job(2, box.write(f"if RANK == 1:\n    {ending}"))
    assert result.returncode == status
    assert message in result.stderr


@pytest.mark.parametrize(
    ("ending", "reaction", "report"),
    [
        ("raise KeyError('mine')", "raise", "rank 1 failed"),
        ("os.kill(os.getpid(), 9)", "raise", "rank 1 was killed by SIGKILL"),
        ("sys.exit(0)", "raise", "rank 1 ended while others still needed it"),
        ("os.kill(os.getpid(), 9)", "sys.exit(5)", "rank 1 was killed by SIGKILL"),
        ("raise KeyError('mine')", "time.sleep(0.3); os._exit(5)", "rank 1 failed"),
    ],
)
def test_the_first_cause_is_reported_and_not_its_echoes(box, ending, reaction, report):
    script = box.write(
        f"""
        dist.init_process_group()
        if RANK == 1:
            {ending}
        try:
            dist.barrier()
        except dist.PeerFailedError:
            {reaction}
        """,
        zmqdist=True,
    )
    result = box.job(3, script)
    assert result.returncode not in (0, 5)
    assert f"zmqdist: {report}" in result.stderr
    assert result.stderr.count("Traceback") <= 1
    assert box.leftovers() == []


def test_keep_going_reports_each_failure_at_once_and_lets_the_rest_finish(box):
    script = box.write(
        """
        if RANK == 1:
            os._exit(3)
        sys.stdin.readline()
        time.sleep(1.3)  # longer than a failed job's ranks are given
        print("finished")
        """
    )
    job = box.start_job(2, "--keep-going", script, stdin=subprocess.PIPE)
    assert job.stderr.readline() == "[1] exited with code 3\n"
    result = finish(job)
    assert (result.returncode, result.stdout) == (3, "[0] finished\n")


def test_a_reader_that_stops_reading_ends_the_job_quietly(box):
    job = box.start_job(2, box.write("while True: print('more')"))
    job.stdout.readline()
    job.stdout.close()
    assert job.wait(60) == 141
    assert job.stderr.read() == ""
    assert box.leftovers() == []


def test_a_program_that_cannot_start_says_why(box):
    broken = box.job(1, box.write("def ("))
    assert (broken.returncode, "SyntaxError" in broken.stderr) == (1, True)
    absent = box.job(1, "-m", "no_such_module")
    assert (absent.returncode, "No module named no_such_module" in absent.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "name a script"),
        (["run", "-n", "2", "-m"], "name a script"),
        (["run", "-n", "2", "absent.py"], "there is no script 'absent.py'"),
        (["run", "-n", "0", __file__], "from 1 to 512, not 0"),
        (["run", "-n", "513", __file__], "from 1 to 512, not 513"),
        (["run", "-n", "two", __file__], "from 1 to 512, not two"),
        (["run", "--keep", __file__], "did you mean --keep-going?"),
    ],
)
def test_a_mistake_in_the_flags_is_named(capsys, arguments, message):
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err
