"""Reads a process's place in its job from the variables of mpiexec or SLURM."""

import contextlib
import os
import struct
from typing import NamedTuple

from zmqdist.base.units import to_whole, variable

_FIRST_SPECIAL_STEP = (
    0xFFFFFFF0  # SLURM's steps from here on, which it may print as negative numbers
)


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int
    local_rank: int | None
    is_on_one_host: bool
    job: str
    """The same in all ranks of one job, and different in other jobs on this host."""


def find_launcher() -> Launcher | None:
    """mpiexec comes first, since it may run inside a SLURM job, whose variables it passes on."""
    rank, size = _number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")
    if rank is not None and size:
        one_host = _number("OMPI_COMM_WORLD_LOCAL_SIZE") in (None, size)
        job = variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid") or str(os.getppid())
        return Launcher("mpiexec", rank, size, _number("OMPI_COMM_WORLD_LOCAL_RANK"), one_host, job)

    rank, size = _number("PMI_RANK"), _number("PMI_SIZE")
    # srun may set those two as well, so they alone do not show that this is mpiexec.
    by_srun = variable("SLURM_PROCID") and not variable("MPI_LOCALNRANKS")
    if rank is not None and size and not by_srun:
        one_host = _number("MPI_LOCALNRANKS") in (None, size)
        job = str(_process_manager())
        return Launcher("mpiexec", rank, size, _number("MPI_LOCALRANKID"), one_host, job)

    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if rank is not None and size and _is_in_a_step() and (rank or not _is_typed_at_a_shell()):
        one_host = (_number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1) == 1
        job = f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}"
        return Launcher("SLURM", rank, size, _number("SLURM_LOCALID"), one_host, job)
    return None


def _is_in_a_step() -> bool:
    """A batch script and the shell of salloc have a task's variables, but are only one process."""
    step = variable("SLURM_STEP_ID")
    if step is None:
        return variable("ENVIRONMENT") != "BATCH"
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _is_typed_at_a_shell() -> bool:
    """Whether the task is the shell of `srun --pty`, so that no other task runs this program.

    The variable alone does not tell: `srun --pty python` has it, and so do the tasks of a further
    `srun` from that shell. But only a shell at a terminal gives each command a process group.
    """
    if not variable("SLURM_PTY_PORT"):
        return False
    if (task := _number("SLURM_TASK_PID")) is None:
        return True
    try:
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        return has_terminal and os.getpgid(task) != os.getpgrp()
    except OSError:  # the task is outside this container
        return os.isatty(0)


def _number(name: str) -> int | None:
    text = variable(name)
    return None if text is None else to_whole(text, name)


def _process_manager() -> int:
    """MPICH has no variable for the job, but one process has made every rank's `PMI_FD`.

    That is usually the parent, but not if a wrapper script has started Python.
    """
    import socket

    with contextlib.suppress(OSError):
        was_blocking = os.get_blocking(fd := _number("PMI_FD") or -1)
        with socket.fromfd(fd, 0, 0) as connection:
            os.set_blocking(fd, was_blocking)  # a default timeout for sockets has changed that
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("iii", credentials)[0])
    return os.getppid()
