"""Checks every interleaving of the models in this folder with spin."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.model


def verify(folder, *definitions, model="rounds.pml"):
    for file in Path(__file__).parent.glob("*.pml"):
        shutil.copy(file, folder)
    for command in (
        ["spin", *(f"-D{name}" for name in definitions), "-a", model],
        ["cc", "-O2", "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=4096", "pan.c", "-o", "pan"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return subprocess.run(["./pan", "-w26"], cwd=folder, capture_output=True, text=True).stdout


def assert_proved(report):
    print(report)
    assert "errors: 0" in report
    assert "Search not completed" not in report and "too small" not in report


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 9), (3, 3)])
def test_no_wake_up_is_lost_and_no_slot_is_read_at_the_wrong_time(tmp_path, ranks, rounds):
    assert_proved(verify(tmp_path, f"RANKS={ranks}", f"ROUNDS={rounds}"))


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_all_send_first_get_through(tmp_path, ranks):
    assert_proved(verify(tmp_path, f"RANKS={ranks}", model="messages.pml"))


@pytest.mark.parametrize("fault", ["NO_INTAKE", "LOOK_BEFORE_PUBLISHING", "NO_RING_ON_READ"])
def test_a_planted_fault_in_messages_is_caught(tmp_path, fault):
    assert "pan:1: invalid end state" in verify(tmp_path, fault, model="messages.pml")


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("NO_RING", "invalid end state"),
        ("NO_SECOND_LOOK", "invalid end state"),
        ("NO_FENCE", "invalid end state"),
        ("NO_COUNT", "invalid end state"),
        ("ANNOUNCE_LAST", "invalid end state"),
        ("ONE_SLOT", "assertion violated"),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, fault, symptom):
    assert f"pan:1: {symptom}" in verify(tmp_path, fault)


def test_a_rank_of_a_pair_must_not_read_its_own_slot_back(tmp_path):
    assert "pan:1: assertion violated" in verify(tmp_path, "RANKS=2", "READ_BACK")


def test_every_rank_reads_the_whole_sum_from_the_tree(tmp_path):
    assert_proved(verify(tmp_path, model="tree.pml"))
    assert "pan:1: invalid end state" in verify(tmp_path, "RESET_LATE", model="tree.pml")
