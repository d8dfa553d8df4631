import itertools
import os
import threading
import time
from unittest import mock

import numpy as np

import zmqdist as dist
from tests.failures.case import WAYS_OUT, FailureCase, for_each, kill_self
from tests.failures.sandbox import all_gone
from tests.jobs import TRANSPORTS
from tests.polling import eventually
from zmqdist.rendezvous.protocol import Rendezvous

LARGE = 2**18


def values(rank, step=0, size=LARGE):
    return np.arange(size) * (rank + 1) + step


class TestDeadRank(FailureCase):
    def await_end_of(self, rank):
        eventually(lambda: all_gone([self.await_sign(f"pid-{rank}")[1]]))

    @for_each(WAYS_OUT)
    def test_every_call_on_every_transport_names_a_rank_that_left_by(self, way):
        self.join()
        uses = ("collective", "recv", "send", "async", "irecv")
        groups = {key: self.subgroup(None, key[1]) for key in itertools.product(uses, TRANSPORTS)}
        survivors = self.subgroup([0, 1, 3])
        if self.rank == 2:
            time.sleep(0.2)  # the others fall asleep
            self.leave(WAYS_OUT[way])

        # Each survivor takes another transport, so nobody learns of the death from another.
        transport = list(TRANSPORTS)[dist.get_rank(survivors)]
        pending = dist.irecv(np.empty(5), 2, groups["irecv", transport])
        with self.blames(2, match=r"all_reduce #\d+ on group .*rank 2 \(pid \d+\)"):
            dist.all_reduce(values(self.rank, size=4096), group=groups["collective", transport])
        with self.blames(2):
            pending.wait()
        with self.blames(2, match="recv"):
            dist.recv(np.empty(5), 2, groups["recv", transport])
        with self.blames(2, match="send"):
            dist.send(values(self.rank, size=2**20), 2, groups["send", transport])
        work = dist.all_reduce(np.arange(5), group=groups["async", transport], async_op=True)
        with self.blames(2):
            work.wait()
        self.assertIsInstance(work.exception(), dist.PeerFailedError)

        array = values(self.rank)
        dist.all_reduce(array, group=survivors)
        self.assertEqual(array, values(0) + values(1) + values(3))

    def test_a_failed_group_stays_failed_and_says_so_in_every_call(self):
        self.join()
        if self.rank == 1:
            self.leave()
        with self.blames(1):
            dist.barrier()
        peer, array = (3 if self.rank == 0 else 0), np.arange(4.0)
        for call in (
            dist.barrier,
            lambda: dist.broadcast(array, 0),
            lambda: dist.all_gather([array.copy() for _ in range(4)], array),
            lambda: dist.all_gather_values(self.rank),
            lambda: dist.share(array if self.rank == 0 else None),
            lambda: dist.send(array, peer),
            lambda: dist.recv(array, peer),
        ):
            with self.blames(1):
                call()
        works = [dist.barrier(async_op=True), dist.isend(array, peer), dist.irecv(array, peer)]
        for work in works:
            with self.blames(1):
                work.wait()
        self.assertEqual(array, [0, 1, 2, 3])
        dist.destroy_process_group()

    @for_each(TRANSPORTS)
    def test_a_death_in_mid_collective_never_gives_a_wrong_result_on(self, transport):
        self.join(transport)
        if self.rank == 0:
            threading.Timer(0.2, self.leave).start()
        with self.blames(0):
            for step in itertools.count():
                array = values(self.rank, step)
                dist.all_reduce(array)
                assert np.array_equal(array, np.arange(LARGE) * 10 + 4 * step)

    @for_each(TRANSPORTS)
    def test_a_sender_and_a_receiver_die_in_mid_message_on(self, transport):
        self.join(transport)
        pair = self.subgroup([0, 1] if self.rank < 2 else [2, 3], transport)
        if self.rank in (0, 3):
            threading.Timer(0.2, self.leave).start()
        array = values(0)
        with self.blames(0 if self.rank < 2 else 3):
            for step in itertools.count():
                if self.rank % 2 == 0:
                    dist.send(values(0, step), self.rank + 1, pair)
                else:
                    dist.recv(array, self.rank - 1, pair)
                    assert np.array_equal(array, values(0, step))

    def test_a_sender_dies_with_its_payload_still_in_zeromq(self):
        self.join("zmq")
        if self.rank == 0:
            with mock.patch("zmqdist.transports.zmq.ZmqTransport.send_message"):
                for peer in (1, 2, 3):
                    dist.send(np.ones(1), peer)
            self.meet("sent", range(4))
            self.leave()
        self.meet("sent", range(4))
        with self.blames(0):
            dist.recv(np.ones(1), 0)

    def test_two_deaths_are_both_named(self):
        self.join()
        self.announce(f"pid-{self.rank}")
        if self.rank in (1, 3):
            self.leave()
        self.await_end_of(1)
        self.await_end_of(3)
        with self.blames(1, 3):
            dist.barrier()

    def test_a_death_is_seen_while_the_dead_ranks_child_holds_its_sockets(self):
        self.join("zmq")
        dist.all_reduce(np.arange(4))
        if self.rank == 3:
            self.announce("doomed-3")
            if os.fork() == 0:
                os.setsid()  # out of the launcher's reach
                try:
                    self.await_sign("noticed")
                finally:
                    os._exit(0)
            kill_self()
        with self.blames(3):
            dist.all_reduce(np.arange(4))
        self.announce("noticed")
        time.sleep(0.1)

    @for_each(["exit_1", "sigkill"])
    def test_a_late_comer_blames_the_first_cause_and_not_those_who_left_by(self, way):
        self.join()
        self.announce(f"pid-{self.rank}")
        if self.rank == 1:
            self.leave()
        if self.rank == 0:
            for rank in (1, 2, 3):
                self.await_end_of(rank)
            with self.blames(1):
                dist.new_group([0, 2, 3])
        with self.blames(1):
            dist.barrier()
        if self.rank != 0:
            self.leave(WAYS_OUT[way])

    def test_the_first_cause_travels_along_a_chain_of_groups(self):
        self.join()
        pairs = [self.subgroup([rank, rank + 1]) for rank in range(3)]
        if self.rank == 3:
            self.leave()
        with self.blames(3):
            dist.barrier(pairs[self.rank])

    @for_each(["exit", "destroy"])
    def test_the_first_cause_is_known_while_a_rank_waits_for_its_last_sends_at(self, way):
        self.join()
        rest, doomed = self.subgroup([0, 1, 2]), self.subgroup([2, 3])
        if self.rank == 3:
            self.leave()
        elif self.rank == 2:
            dist.isend(np.zeros(8 << 20), 0, group=rest)
            with self.blames(3):
                dist.barrier(doomed)
            if way == "destroy":
                dist.destroy_process_group(rest)
        elif self.rank == 1:
            with self.blames(3):
                dist.recv(np.zeros(1), 2, group=rest)
            self.announce("blamed")
        else:
            self.await_sign("blamed")

    def test_a_rank_that_has_gone_on_after_a_failure_is_blamed_for_its_own_exit(self):
        self.join()
        doomed, rest = self.subgroup([0, 1]), self.subgroup([1, 2, 3])
        if self.rank == 0:
            self.leave()
        if self.rank == 1:
            with self.blames(0):
                dist.barrier(doomed)
        dist.barrier(rest)
        if self.rank == 1:
            self.leave(WAYS_OUT["exit_1"])
        with self.blames(1):
            dist.barrier(rest)

    @for_each(TRANSPORTS)
    def test_a_rank_that_did_its_part_and_left_causes_no_error_on(self, transport):
        self.join(transport)
        self.announce(f"pid-{self.rank}")
        array = values(self.rank)
        dist.broadcast(array, 3)
        self.assertEqual(array, values(3))
        if self.rank == 3:
            dist.send(values(7, size=6), 0)
        elif self.rank == 1:
            self.await_sign("received")
            time.sleep(0.1)
            dist.send(values(8, size=6), 0)
        elif self.rank == 0:
            self.await_end_of(3)
            dist.recv(array[:6], 3)
            self.assertEqual(array[:6], values(7, size=6))
            self.announce("received")
            self.assertEqual(dist.recv(array[:6]), 1)
            self.assertEqual(array[:6], values(8, size=6))

    def test_survivors_form_a_new_group_on_a_store(self):
        self.join()
        if self.rank == 0:
            self.leave()
        with self.blames(0):
            dist.barrier()
        group = dist.ProcessGroup(dist.FileStore(self.file_name), self.rank - 1, 3)
        array = values(self.rank)
        dist.all_reduce(array, group=group)
        self.assertEqual(array, values(1) + values(2) + values(3))


class TestDeathInRendezvous(FailureCase):
    def test_the_launcher_makes_known_a_rank_that_never_announced_itself(self):
        if self.rank == 2:
            self.leave()
        with self.blames(2):
            self.join()
        self.assertFalse(dist.is_initialized())

    @for_each(["file_0", "file_2", "ipc_0", "ipc_2"])
    def test_a_rank_that_has_announced_itself_is_named_with(self, setting):
        scheme, victim = setting[:-2], int(setting[-1])
        if self.rank == 3:  # keeps the rendezvous open
            return
        wait = Rendezvous._wait

        def wait_then_leave(*arguments):
            self.announce(f"in-{self.rank}")
            if self.rank == victim and all(self.sign(f"in-{r}").exists() for r in range(3)):
                self.leave()
            wait(*arguments)

        with mock.patch.object(Rendezvous, "_wait", wait_then_leave), self.blames(victim):
            self.join(init_method=f"{scheme}://{self.file_name}-meet", rank=self.rank, world_size=4)

    def test_a_rank_that_left_because_the_host_died_is_not_blamed(self):
        if self.rank == 3:  # keeps the rendezvous open
            return
        wait = Rendezvous._wait

        def look_only_after_the_others_have_gone(rendezvous, missing):
            if len(rendezvous._peers) == 3:
                self.meet("in", range(3))
                if self.rank == 0:
                    self.leave()
                eventually(
                    lambda: all_gone(self.await_sign(f"in-{r}")[1] for r in range(self.rank))
                )
            wait(rendezvous, missing)

        with (
            mock.patch.object(Rendezvous, "_wait", look_only_after_the_others_have_gone),
            self.assertRaises(dist.PeerFailedError) as caught,
        ):
            self.join(init_method=f"ipc://{self.file_name}-meet", rank=self.rank, world_size=4)
        self.assertEqual(caught.exception.ranks, [0])

    def test_a_new_group_names_the_dead_host_of_its_store(self):
        self.join(init_method=f"ipc://{self.file_name}-meet", rank=self.rank, world_size=4)
        dist.barrier()
        if self.rank == 0:
            self.leave()
        with self.blames(0):
            dist.new_group()
