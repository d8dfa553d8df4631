"""Requests and replies between a Router and its two kinds of client."""

import contextlib

import pytest
import zmq

from tests.store.processes import eventually
from zmqdist.wire.dealer import Dealer
from zmqdist.wire.requester import DisconnectedError, Requester
from zmqdist.wire.router import Delivery, Router


@pytest.fixture
def router(folder):
    with contextlib.closing(Router(f"ipc://{folder}/socket", backlog=4)) as router:
        yield router


@pytest.fixture
def requester(folder):
    with contextlib.closing(Requester(f"ipc://{folder}/socket")) as requester:
        yield requester


def ask(requester, *frames, check=lambda: None):
    return [bytes(frame) for frame in requester.request(frames, check)]


def test_replies_find_their_requests_in_any_order(router, requester, background):
    asked = [background(ask, requester, b"%d" % n, b"", b"end") for n in range(8)]
    for message in reversed([router.receive(20) for _ in asked]):
        assert router.reply(message.envelope, message.body[::-1]) is Delivery.SENT
    assert [each.result() for each in asked] == [[b"end", b"", b"%d" % n] for n in range(8)]
    assert router.receive(0) is None


def test_the_reply_to_an_abandoned_request_reaches_no_later_one(router, requester, background):
    received = background(router.receive, 20)

    def give_up():
        if received.done():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        ask(requester, b"first", check=give_up)
    second = background(ask, requester, b"second")
    for message in (received.result(), router.receive(20)):
        router.reply(message.envelope, message.body)
    assert second.result() == [b"second"]


def test_a_last_reply_arrives_and_then_every_request_fails(folder, requester, background):
    first = background(ask, requester, b"last words")  # before there is a server
    with contextlib.closing(Router(requester.endpoint)) as router:
        message = router.receive(20)
        router.reply(message.envelope, message.body)
    assert first.result() == [b"last words"]
    for _ in ("on the socket that was connected", "on a new one"):
        with pytest.raises(DisconnectedError):
            ask(requester, b"anybody?")


@pytest.mark.parametrize("size", [1000, 100_000, 10_000_000])
def test_a_buffer_may_be_reused_as_soon_as_it_is_sent(router, size):
    dealer, buffer = Dealer(router.endpoint, router.context), bytearray(b"abcde" * (size // 5))
    try:
        dealer.send(b"label", [buffer])
        buffer[:] = bytes(size)
        message = router.receive(20)
    finally:
        dealer.close(flush=False)
    assert message.envelope[1:] == [b"label", b""]
    assert bytes(message.body[0]) == b"abcde" * (size // 5)


def test_a_reply_that_cannot_be_delivered_is_reported(router):
    with zmq.Context() as context, context.socket(zmq.DEALER) as deaf:
        deaf.rcvhwm, deaf.linger = 1, 0
        deaf.connect(router.endpoint)
        deaf.send_multipart([b"", b"request"])
        envelope = router.receive(20).envelope
        deliveries = {router.reply(envelope, [bytes(2**20)]) for _ in range(50)}
        assert deliveries == {Delivery.SENT, Delivery.FULL}
    eventually(lambda: not router.receive(0) and router.reply(envelope, [b""]) is Delivery.GONE)


def test_a_caller_that_gave_up_can_still_collect_the_reply(router, requester, background):
    def give_up():
        raise TimeoutError

    resumes = []
    with pytest.raises(TimeoutError):
        requester.request([b"slow"], give_up, resumes.append)
    (resume,) = resumes
    router.reply(router.receive(20).envelope, [b"late"])
    assert background(resume, lambda: None).result() == [b"late"]
