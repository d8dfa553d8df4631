"""`zmqdist run` with torchrun's options, and jobs that other launchers start, or none."""

import os
import socket

import pytest

from tests.failures.sandbox import finish
from zmqdist.cli import main
from zmqdist.host.machine import core_count


def run(box, *arguments):
    return box.python("-m", "zmqdist", "run", *arguments)


def test_a_torchrun_command_line_works_as_it_is(box):
    names = "MASTER_PORT ROLE_RANK GROUP_RANK TORCHELASTIC_RESTART_COUNT ZMQDIST_GROUP_TIMEOUT"
    options = "--standalone --nnodes=1:1 --nproc_per_node=CPU --master_port 29876 --no-python"
    result = run(box, *options.split(), "--group-timeout=2 min", "printenv", *names.split())
    lines = result.stdout.splitlines()
    assert len(lines) == 5 * core_count(), result.stderr
    assert [line[4:] for line in lines if line[1] == "0"] == ["29876", "0", "0", "0", "120.0"]


def test_the_flag_that_replaces_gloo_reaches_the_ranks(box):
    result = run(box, "-n1", "--replace-gloo", "--no-python", "printenv", "ZMQDIST_REPLACE_GLOO")
    assert result.stdout.split()[-1] == "1"


def test_a_failed_job_is_restarted_and_each_attempt_has_its_logs(box):
    script = """
        dist.init_process_group()
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        print("noise", file=sys.stderr)
        dist.barrier()
        sys.exit(3 if RANK and attempt < int(sys.argv[1]) else 0)
        """
    options = ["-n2", "--max-restarts=1", "--log-dir", "my logs", "--tee", "1", "-r", "1:2"]
    for failures, code in ((1, 0), (2, 3)):
        result = run(box, *options, box.write(script, zmqdist=True), failures)
        assert result.returncode == code and result.stdout.count("[1] attempt") == 2
        assert result.stderr.count("restart 1 of 1") == 1
        assert "[0] noise" in result.stderr and "[1] noise" not in result.stderr
    logs = box.folder / "my logs"
    assert [p.read_text() for p in logs.glob("*/attempt_1/0/*")] == ["attempt 1\n"] * 2
    assert [p.read_text() for p in logs.glob("*/attempt_0/1/stderr.log")] == ["noise\n"] * 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--nnodes=2", "to torchrun"),
        ("--nnodes=1:4", "to torchrun"),
        ("--node_rank=1", "to torchrun"),
        ("--nproc-per-node=gpu", "CPU only"),
        ("--tee=4", "--tee must be"),
        ("--tee=5:1", "names rank 5"),
        ("--max-restarts=-1", "--max-restarts must be"),
        ("--group-timeout=soon", "--group-timeout must be"),
        ("--log-dir=/dev/null/logs", "cannot write logs"),
        ("--no-python", "no executable"),
        ("--stand-alone", "did you mean --standalone?"),
        ("--verbose", "see zmqdist run --help"),
    ],
)
def test_an_option_that_cannot_work_gets_one_line(capsys, option, message):
    assert main(["run", "-n2", option, __file__]) == 2
    assert message in capsys.readouterr().err


SUM = "dist.init_process_group(timeout=30); print(dist.all_reduce_value(int(sys.argv[1])))"


def open_mpi(job, rank, stack):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": job}, ()


def slurm(job, rank, stack):
    return {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": job}, ()


def mpich(job, rank, stack):
    _, theirs = map(stack.enter_context, socket.socketpair())
    return {"PMI_RANK": rank, "PMI_SIZE": 2, "PMI_FD": theirs.fileno()}, [theirs.fileno()]


@pytest.mark.parametrize(("launcher", "jobs"), [(open_mpi, 2), (slurm, 2), (mpich, 1)])
def test_ranks_meet_by_another_launchers_variables_and_jobs_stay_apart(box, launcher, jobs):
    script, ranks = box.write(SUM, zmqdist=True), []
    for rank in range(2):
        for job in range(1, jobs + 1):
            variables, fds = launcher(job, rank, box._stack)
            env = {name: str(value) for name, value in variables.items()}
            ranks.append(box.start(script, 10 * job + rank, env=env, pass_fds=fds))
    assert [finish(each).stdout for each in ranks] == ["21\n", "41\n"][:jobs] * 2
    assert box.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Open MPI", "MPICH"])
@pytest.mark.timeout(300)
def test_ranks_meet_under_a_real_mpiexec(box, name):
    from bench.contenders import mpi_command

    prefix = [os.fspath(word) for word in mpi_command(name, 3)[:-1]]
    result = box.python(box.write(SUM, zmqdist=True), 5, prefix=prefix)
    assert result.stdout.split() == ["15"] * 3, result.stderr


@pytest.mark.parametrize(
    "env", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}]
)
def test_a_script_that_no_launcher_has_started_is_one_rank(box, env):
    assert box.python(box.write(SUM, zmqdist=True), 5, env=env).stdout == "5\n"


def test_slurm_on_several_nodes_needs_an_address(box):
    env = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"}
    assert "set MASTER_ADDR" in box.python(box.write(SUM, zmqdist=True), 5, env=env).stderr
