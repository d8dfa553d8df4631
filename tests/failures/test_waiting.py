import contextlib
import ctypes
import itertools
import os
import signal
import threading
from unittest import mock

import numpy as np

import zmqdist as dist
from tests.failures.case import PROMPTLY, FailureCase, for_each
from tests.failures.sandbox import state_of
from tests.jobs import TRANSPORTS
from tests.polling import eventually
from zmqdist.process_group import failure_detector
from zmqdist.transports.zmq import ZmqTransport

FOR_EVER = 600  # longer than a test may run, so a wait that ends was not ended by its timeout


class TestLateRanks(FailureCase):
    def times_out(self, *ranks, match):
        return self.blames(*ranks, error=dist.DistTimeoutError, match=match)

    def impatient_group(self, transport=None, seconds=0.5):
        """Forming it may take longer on a busy machine, so the timeout is set afterwards."""
        group = self.subgroup(None, transport)
        group._member.communicator.detector.seconds = seconds
        return group

    def test_both_waiters_name_exactly_the_two_ranks_that_never_arrive(self):
        self.join()
        groups = [self.impatient_group(transport, 0.3) for transport in TRANSPORTS]
        messages = self.impatient_group(None, 0.3)
        if self.rank in (0, 2):
            for number, group in enumerate(groups):
                self.meet(f"round-{number}", (0, 2))
                with self.times_out(1, 3, match="all_reduce.*after 0.3 s: ranks 1 and 3"):
                    dist.all_reduce(np.arange(4096), group=group)
                with self.blames(1, 3, error=dist.DistTimeoutError):
                    dist.barrier(group)
            with self.times_out(self.rank + 1, match="recv.*after 0.3 s"):
                dist.recv(np.empty(3), self.rank + 1, messages)
        dist.barrier()

    def test_a_rendezvous_names_exactly_the_ranks_that_never_arrive(self):
        self.meet("ready", range(4))
        if self.rank in (0, 2):
            with self.blames(1, 3, error=dist.DistTimeoutError, match="init_process_group"):
                self.join(timeout=1)
        self.meet("done", range(4))

    def test_a_rank_that_timed_out_and_left_is_not_blamed(self):
        self.join()
        group = self.impatient_group(seconds=0.3 if self.rank == 0 else 1.0)
        self.meet("ready", range(4))
        if self.rank != 3:
            with self.blames(3, error=dist.DistTimeoutError):
                dist.barrier(group)
        if self.rank == 0:
            self.leave()
        self.meet("done", (1, 2, 3))

    @for_each(TRANSPORTS)
    def test_a_rank_stopped_in_mid_transfer_is_late_not_dead_on(self, transport):
        self.join()
        group = self.impatient_group(transport, 1.0)
        dist.barrier()
        array = np.arange(2**18)
        if self.rank == 1:
            self.announce("stopping")
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        with self.blames(1, error=dist.DistTimeoutError, match="all_reduce"):
            while True:
                dist.all_reduce(array, dist.ReduceOp.MAX, group)
        if self.rank != 1:
            self.meet("timed-out", (0, 2, 3))
        if self.rank == 0:
            pid = self.await_sign("stopping")[1]
            eventually(lambda: state_of(pid) == "T")
            os.kill(pid, signal.SIGCONT)
        self.assertEqual(dist.all_gather_values(self.rank), [0, 1, 2, 3])

    def test_a_rank_that_waits_for_a_late_ranks_zeromq_chunk_is_not_late_itself(self):
        self.join()
        group = self.impatient_group("zmq", 1.2 if self.rank == 3 else 1.0)
        dist.barrier()
        send = ZmqTransport.send_message

        def stall_before_rank_3(transport, to, serial, payload):
            if (self.rank, to) == (1, 3):
                self.meet("done", range(4))
                self.leave()
            send(transport, to, serial, payload)

        with (
            mock.patch.object(ZmqTransport, "send_message", stall_before_rank_3),
            mock.patch.object(failure_detector, "_STEP_GRACE_SECONDS", PROMPTLY),  # if busy
            self.blames(1, error=dist.DistTimeoutError),
        ):
            dist.all_reduce(np.arange(9), group=group)
        self.meet("done", range(4))

    def test_a_rank_that_holds_the_gil_for_seconds_is_late_not_dead(self):
        self.join()
        groups = [self.subgroup(None, transport) for transport in TRANSPORTS]
        arrays = [np.arange(4096) * self.rank for _ in groups]
        if self.rank == 2:
            ctypes.PyDLL(None).sleep(2)
        works = [
            dist.all_reduce(array, group=group, async_op=True)
            for array, group in zip(arrays, groups, strict=True)
        ]
        for work, array in zip(works, arrays, strict=True):
            work.wait()
            self.assertEqual(array, np.arange(4096) * 6)


def sleeps(pid):
    """Whether five looks in a row find it asleep. A process that spins or yields never is."""
    return all(state_of(pid) == "S" for _ in range(5))


class TestIdleRanks(FailureCase):
    def test_ranks_that_wait_for_a_late_one_sleep(self):
        self.join()
        by_zmq = self.subgroup([0, 3], "zmq")
        pair = self.subgroup([0, 1])
        array = np.arange(3) * self.rank
        self.announce(f"waits-{self.rank}")
        if self.rank == 0:
            pids = [self.await_sign(f"waits-{rank}")[1] for rank in (1, 2, 3)]
            for pid in pids * 20:
                eventually(lambda pid=pid: sleeps(pid))
            dist.barrier(pair)
            dist.send(np.arange(3) * 7, 2)
            dist.send(np.arange(3) * 7, 3, by_zmq)
        elif self.rank == 1:
            dist.barrier(pair)
        else:
            dist.recv(array, 0, by_zmq if self.rank == 3 else None)
            self.assertEqual(array, [0, 7, 14])

    def test_ranks_on_one_core_sleep_between_messages_and_wake_for_each(self):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        self.join(timeout=FOR_EVER)
        pids, received = dist.all_gather_values(os.getpid())[1:], dist.shared_empty(4, int)
        detector = dist.group.WORLD._member.communicator.detector
        detector.pause = FOR_EVER  # or the next look at the peers would hide a lost wake-up
        for step in range(1, 151):
            if self.rank == 0:
                eventually(lambda: all(map(sleeps, pids)))
            dist.broadcast(array := np.array([0 if self.rank else step]), 0)
            received[self.rank] = array[0]
            if self.rank == 0:
                eventually(lambda step=step: all(received == step))


class TestCtrlC(FailureCase):
    @property
    def world_size(self):
        return 2

    @contextlib.contextmanager
    def interrupted(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT)).start()
        with self.assertRaises(KeyboardInterrupt):
            yield

    def test_ctrl_c_ends_every_kind_of_wait(self):
        self.join(timeout=FOR_EVER)
        calls = [
            dist.barrier,
            lambda group: dist.barrier(group, async_op=True).wait(),
            lambda group: dist.all_gather_values("x", group),
            lambda group: dist.recv(np.empty(3), 1, group),
            lambda group: dist.irecv(np.empty(3), 1, group).wait(),
        ]
        cases = list(itertools.product(calls, ("zmq", "segment")))
        groups = [self.subgroup(None, transport, FOR_EVER) for _, transport in cases]
        if self.rank == 0:
            for (call, _), group in zip(cases, groups, strict=True):
                with self.interrupted():
                    call(group)
            with self.assertRaisesRegex(dist.DistBackendError, "interrupted"):
                dist.barrier(groups[0])
            with self.interrupted():
                dist.new_group()
        dist.barrier()

    def test_ctrl_c_ends_init_and_get(self):
        if self.rank == 0:
            store = dist.ZmqStore(f"ipc://{self.file_name}-store", is_master=True)
            for waiting in (store, dist.FileStore(self.file_name), dist.HashStore()):
                with self.interrupted():
                    waiting.get("never")
        init = dist.init_process_group  # loaded before the signal comes
        for scheme in ("ipc", "file"):  # with ipc, rank 0 waits for a guest, rank 1 for its host
            with self.interrupted():
                url = f"{scheme}://{self.file_name}-{scheme}{self.rank}"
                init(None, url, FOR_EVER, 2, self.rank)
            self.assertFalse(dist.is_initialized())

    def test_a_rank_that_is_interrupted_in_a_collective_does_not_leave_its_peer_waiting(self):
        self.join(timeout=FOR_EVER)
        if self.rank == 0:
            with self.interrupted():
                dist.barrier()
            self.announce("doomed-0")
        else:
            self.await_sign("doomed-0")
            with self.blames(0):
                dist.barrier()
                dist.barrier()
        self.meet("done", (0, 1))
