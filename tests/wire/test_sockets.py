"""Requests and replies between a Router and its two kinds of client."""

import contextlib

import pytest
import zmq

from tests.polling import eventually
from zmqdist.wire.channels import Dealer, Delivery, Router
from zmqdist.wire.req_client import DisconnectedError, ReqClient


@pytest.fixture
def router(folder):
    with contextlib.closing(Router(f"ipc://{folder}/socket", send_backlog=4)) as router:
        yield router


@pytest.fixture
def client(folder):
    with contextlib.closing(ReqClient(f"ipc://{folder}/socket")) as client:
        yield client


def ask(client, *frames, check=lambda: None):
    return [bytes(frame) for frame in client.request(frames, check)]


def test_replies_find_their_requests_in_any_order(router, client, background):
    asked = [background(ask, client, b"%d" % n, b"", b"end") for n in range(8)]
    for message in reversed([router.receive(20) for _ in asked]):
        assert router.send(message.envelope, message.body[::-1]) is Delivery.SENT
    assert [each.result() for each in asked] == [[b"end", b"", b"%d" % n] for n in range(8)]
    assert router.receive(0) is None


def test_the_reply_to_an_abandoned_request_reaches_no_later_one(router, client, background):
    received = background(router.receive, 20)

    def give_up():
        if received.done():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        ask(client, b"first", check=give_up)
    second = background(ask, client, b"second")
    for message in (received.result(), router.receive(20)):
        router.send(message.envelope, message.body)
    assert second.result() == [b"second"]


def test_a_last_reply_arrives_and_then_every_request_fails(folder, client, background):
    first = background(ask, client, b"last words")  # before there is a server
    with contextlib.closing(Router(client.endpoint)) as router:
        message = router.receive(20)
        router.send(message.envelope, message.body)
    assert first.result() == [b"last words"]
    for _ in ("on the socket that was connected", "on a new one"):
        with pytest.raises(DisconnectedError):
            ask(client, b"anybody?")


@pytest.mark.parametrize("size", [1000, 100_000, 10_000_000])
def test_a_buffer_may_be_reused_as_soon_as_it_is_sent(router, size):
    dealer, buffer = Dealer(router.endpoint, router.context), bytearray(b"abcde" * (size // 5))
    try:
        dealer.send([b"label", b""], [buffer])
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
        deliveries = {router.send(envelope, [bytes(2**20)]) for _ in range(50)}
        assert deliveries == {Delivery.SENT, Delivery.FULL}
    eventually(lambda: not router.receive(0) and router.send(envelope, [b""]) is Delivery.GONE)


def test_a_caller_that_gave_up_can_still_collect_the_reply(router, client, background):
    def give_up():
        raise TimeoutError

    resumes = []
    with pytest.raises(TimeoutError):
        client.request([b"slow"], give_up, resumes.append)
    (resume,) = resumes
    router.send(router.receive(20).envelope, [b"late"])
    assert background(resume, lambda: None).result() == [b"late"]
