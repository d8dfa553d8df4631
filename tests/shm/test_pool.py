import os

import numpy as np
import pytest

from shm import pool
from shm.pool import Borrower, Lender


@pytest.fixture
def lender():
    lender = Lender(stream_from=2**23)
    yield lender
    lender.close()


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def lend(lender, *arrays):
    return lender.lend([array.data for array in arrays])


def is_named(loan):
    return os.path.exists(f"/dev/shm/{os.path.basename(loan.name)}")


def is_mapped(loan):
    with open("/proc/self/maps") as maps:
        return loan.name in maps.read()


@pytest.mark.parametrize("sizes", [[1], [63, 0, 64, 65, 100_001], [2**23 + 3, 7]])
def test_buffers_arrive_whole_aligned_and_writable(lender, sizes):
    arrays = [noise(size, seed) for seed, size in enumerate(sizes)]
    parts = Borrower().borrow(lend(lender, *arrays))
    for part, array in zip(parts, arrays, strict=True):
        np.testing.assert_array_equal(part, array)
        assert part.flags.writeable and part.ctypes.data % (16 if part.flags.owndata else 64) == 0


def test_a_segment_is_lent_again_only_when_the_last_view_of_it_has_gone(lender):
    borrower, array = Borrower(), noise(10_000)
    first = lend(lender, array, array)
    assert is_named(first)
    view = memoryview(borrower.borrow(first)[1][5:].view(np.int8))
    assert not is_named(first)
    second = lend(lender, ~array, ~array)
    assert second.name != first.name and lender.outstanding() == 2
    assert view.tobytes() == array[5:].tobytes()
    del view
    assert lender.outstanding() == 1
    assert lend(lender, array, array).name == first.name


def test_a_loan_that_is_recalled_or_cannot_be_filled_is_free_again(lender):
    loan = lend(lender, noise(5000))
    lender.recall(loan)
    with pytest.raises((BufferError, ValueError)):
        lender.lend([noise(10_000).data[::2]])
    assert lender.outstanding() == 0
    assert lend(lender, noise(5000)).name == loan.name


def test_a_borrower_that_keeps_everything_does_not_drain_the_pool(lender):
    borrower = Borrower()
    kept = [borrower.borrow(lend(lender, noise(5000, seed)))[0] for seed in range(100)]
    assert lender.outstanding() == pool._MOST_HELD
    for seed, part in enumerate(kept):
        np.testing.assert_array_equal(part, noise(5000, seed))


def test_there_is_no_loan_beyond_the_limit_or_half_the_free_memory(lender, monkeypatch):
    loans = [lend(lender, noise(100)) for _ in range(pool._MOST_SEGMENTS + 1)]
    assert all(loans[:-1]) and loans[-1] is None
    lender.recall(loans[0])
    monkeypatch.setattr(pool, "free_bytes", lambda: 2**20)
    assert lend(lender, noise(2**19 + 1)) is None
    assert lend(lender, noise(2**18)) and not is_named(loans[0])


def test_idle_segments_are_given_up_on_both_sides_but_lent_ones_are_not(lender):
    borrower = Borrower()
    idle, busy = lend(lender, noise(5000)), lend(lender, noise(5000, 1))
    borrower.borrow(idle)
    (kept,) = borrower.borrow(busy)
    lender.trim()
    borrower.trim()
    assert is_mapped(idle)
    lender.trim(0)
    borrower.trim()
    assert not is_mapped(idle) and lender.outstanding() == 1
    np.testing.assert_array_equal(kept, noise(5000, 1))


def test_closing_removes_names_and_leaves_the_borrowers_arrays_valid(lender):
    borrower = Borrower()
    unread, read = lend(lender, noise(5000)), lend(lender, noise(5000, 1))
    (kept,) = borrower.borrow(read)
    lender.close()
    borrower.close()
    assert not is_named(unread) and lend(lender, noise(5000)) is None
    with pytest.raises(FileNotFoundError):
        borrower.borrow(unread)
    np.testing.assert_array_equal(kept, noise(5000, 1))
    del kept
    assert not is_mapped(read)
