import os

import pytest

import zmqdist as dist
from tests.polling import eventually
from zmqdist.rendezvous.protocol import Rendezvous


@pytest.mark.parametrize("next_call", ["barrier", "new_group"])
def test_a_rank_that_fails_at_the_very_end_of_forming_a_group_is_not_blamed(next_call):
    """Rank 0 dies once it has formed the group. Rank 1 has formed it too, but rank 2 is slower."""

    def rank(number):
        all_gather = Rendezvous.all_gather

        def until_a_rank_dies(self, payload):
            all_gather(self, payload)
            self.await_failure()

        if number == 2:
            Rendezvous.all_gather = until_a_rank_dies
        with pytest.raises(dist.PeerFailedError) as caught:
            dist.init_process_group()
            if number == 0:
                os._exit(0)
            eventually(lambda: dist.group.WORLD._member.communicator.detector.gone() == [0, 2])
            getattr(dist, next_call)()
        assert caught.value.ranks == [0]

    dist.spawn(rank, nprocs=3)
