"""The wire format as docs/stores.md gives it, spoken from bare pyzmq, and its limits."""

import random
import socket
import time

import pytest
import zmq
from msgspec.msgpack import decode, encode

import zmqdist as dist
from tests.polling import eventually


@pytest.fixture
def connect():
    context, sockets = zmq.Context(), []

    def connect(endpoint, kind=zmq.REQ, **options):
        sockets.append(context.socket(kind))
        for name, value in {"linger": 0, "rcvtimeo": 20_000, **options}.items():
            setattr(sockets[-1], name, value)
        sockets[-1].connect(endpoint)
        return sockets[-1]

    yield connect
    context.destroy()


def frame(*request):
    return b"\x01" + encode(request)


def exchange(bare, *frames):
    bare.send_multipart(frames)
    (reply,) = bare.recv_multipart()
    assert reply[0] == 1
    return decode(reply[1:])


def test_a_bare_req_socket_speaks_every_operation(master, connect):
    caller = encode([[[1, 0, "elsewhere"], 7], b"call"])
    bare = connect(master.endpoint)
    for request, result in [
        (("set", ["a", "b"], [b"1", b"2"]), None),
        (("get", ["b", "a"]), [b"2", b"1"]),
        (("wait", ["a"], [], 0, 1.5), None),
        (("check", ["a", "z"]), False),
        (("append", ["a"], [b"0"]), None),
        (("add", ["a"], [], 5), 15),
        (("compare_set", ["b"], [b"2", b"3"]), b"3"),
        (("set", ["p/x"], [b""]), None),
        (("list_keys", ["p/"]), ["x"]),
        (("delete_key", ["p/x"]), True),
        (("num_keys", [""]), 2),
        (("queue_push", ["q"], [b"item"]), None),
        (("queue_len", ["q"]), 1),
        (("queue_pop", ["q"], [], 1), b"item"),
        (("arrive", ["gate"], [], 1), 1),
        (("pass", ["gate"], [], 1), None),
        (("arrive", ["gate"], [caller], 2), 3),
        (("leave", ["gate"], [caller], 3), False),
    ]:
        assert exchange(bare, frame(*request)) == ["ok", result], request
    assert master.multi_get(["a", "b"]) == [b"15", b"3"]

    _, (_, state, server) = exchange(bare, frame("hello", ["me"], [encode([1, 0, "elsewhere"])]))
    assert state == "serving"
    assert exchange(bare, frame("check", ["a"], [], 0, 0, server)) == ["ok", True]
    assert exchange(bare, frame("check", ["a"], [], 0, 0, server + 1))[0] == "gone"
    assert exchange(bare, frame("bye", ["me"])) == ["ok", None]
    assert exchange(bare, frame("queue_pop", ["q"]))[0] == "empty"
    assert exchange(bare, frame("get", ["z"], [], 0, 0.01))[0] == "timeout"


def test_the_bytes_are_as_documented(master, connect):
    bare = connect(master.endpoint)
    bare.send(bytes.fromhex("01 94 a3616464 91a16e 90 05"))
    assert bare.recv() == bytes.fromhex("01 92 a26f6b 05")


def test_one_pending_request_is_answered_when_its_key_is_set(master, connect):
    bare = connect(master.endpoint, zmq.DEALER)
    bare.send_multipart([b"first", b"", frame("get", ["k"])])
    bare.send_multipart([b"second", b"", frame("check", ["k"])])
    assert bare.recv_multipart() == [b"second", b"", b"\x01" + encode(["ok", False])]
    master.set("k", "v")
    assert bare.recv_multipart() == [b"first", b"", b"\x01" + encode(["ok", [b"v"]])]


def test_bad_requests_get_an_error_reply(master, connect):
    bare = connect(master.endpoint)
    for frames, words in [
        ([b""], "version 1"),
        ([b"\x02" + encode(["get", ["k"]])], "version 1, but the message has 2"),
        ([b"\x01"], "malformed"),
        ([b"\x01\x92\xa3get\xdd\xff\xff\xff\xff"], "malformed"),
        ([b"\x01\x97" + frame("get", [], [], 0, 0, 0)[2:] + b"\x91" * 10**5], "malformed"),
        ([frame("set", ["k"], ["text"])], "malformed"),
        ([frame("hello", ["me"], [b"\xc1"])], "malformed hello"),
        ([frame("bye")], "malformed bye"),
        ([frame("eval", ["k"])], "unknown operation 'eval'"),
        ([frame("set", ["k", "l"], [b"v"])], "wrong number"),
        ([frame("arrive", ["k"], [], 0)], "0 clients"),
        ([frame("arrive", ["k"], [b"me"], 2)], "malformed caller"),
        ([frame("set", ["k" * 70_000], [b"v"])], "64 KiB"),
        ([frame("set", ["k"], [b"v"]), b"more"], "one frame"),
    ]:
        status, message = exchange(bare, *frames)
        assert status == "error"
        assert words in message
    assert master.list_keys() == []


def test_no_input_stops_the_server_or_changes_other_keys(master, connect):
    rng = random.Random(0)
    kept = {f"kept-{index}": rng.randbytes(20) for index in range(5)}
    master.multi_set(kept.keys(), kept.values())
    operations = (
        *("set", "get", "wait", "check", "append", "add", "compare_set", "delete_key", "hello"),
        *("list_keys", "num_keys", "queue_push", "queue_pop", "queue_len", "arrive", "pass", "bye"),
        "leave",
    )
    oddities = [None, True, -(2**63), 2**64 - 1, float("nan"), -1e308, "", b"", {}, [[]], ["k"] * 3]
    marker = [b"marker", b"", frame("check", [])]
    answered = 0
    for _ in range(30):
        bare = connect(master.endpoint, zmq.DEALER)
        for _ in range(200):
            values = rng.choices([b"1", encode([-1, 2**63, ""])], k=rng.randrange(3))
            request = [rng.choice(operations), ["k"], values, rng.randrange(3), 0.001, 0]
            if rng.random() < 0.5:
                request[rng.randrange(6)] = rng.choice(oddities)
            data = bytearray(frame(*request))
            for _ in range(rng.choice([0, 0, 1, 3])):
                at = rng.randrange(len(data) + 1)
                data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
            bare.send_multipart([*rng.choice([[b""], [b""], [b"id", b""], [], [b"", b""]]), data])
            bare.send_multipart(marker)
            while (reply := bare.recv_multipart())[0] != b"marker":
                answered += decode(reply[-1][1:])[0] == "ok"
    assert answered > 300  # so the requests did reach past the decoder
    assert master.multi_get(kept) == list(kept.values())


def test_bytes_that_are_not_zeromq_and_an_oversized_frame_hurt_nobody_else(master):
    handshake = b"\x01\x00"  # the oldest greeting, after which frames begin at once
    oversized = handshake + b"\xff" + (2**40).to_bytes(8, "big") + b"\x00"
    for data in (b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(4096), oversized):
        with socket.create_connection(("127.0.0.1", master.port), timeout=20) as raw:
            raw.sendall(data)
            while data is oversized and raw.recv(4096):  # until the server hangs up
                pass
            assert master.add("alive", 1)
    assert master.list_keys() == ["alive"]


def test_a_client_that_never_reads_costs_bounded_memory(script, connect):
    host = script("""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        store.set("large", bytes(2**20))
        print(store.endpoint)
        store.get("done")
        status = open("/proc/self/status")
        print(*[line.split()[1] for line in status if line.startswith("VmHWM")])
        status.close()
    """)
    endpoint = host.line()
    deaf = connect(endpoint, zmq.DEALER, rcvhwm=1)
    for request in [frame("get", ["large"])] * 1000 + [frame("get", ["x" * 60_000])] * 5000:
        deaf.send_multipart([b"", request])
    deaf.send_multipart([b"", frame("set", ["sent"], [b""])])
    with dist.ZmqStore(endpoint) as other:
        assert other.get("large") == bytes(2**20)
        other.wait(["sent"])
        other.set("done", "")
    assert int(host.finish()) < 250_000  # KiB; keeping it all would take 1.3 GB


def test_an_item_is_not_lost_on_a_client_that_left(master, connect):
    bare = connect(master.endpoint, zmq.DEALER)
    bare.send_multipart([b"", frame("queue_pop", ["q"], [], 1)])
    bare.send_multipart([b"", frame("check", [])])
    bare.recv_multipart()
    bare.close()
    time.sleep(0.3)  # nothing shows when the server has seen the connection end
    master.queue_push("q", "item")
    eventually(lambda: master.queue_len("q") == 1)
    assert master.queue_pop("q") == b"item"


@pytest.mark.parametrize("pair", ["tcp", "file"], indirect=True)
def test_the_longest_key_and_a_64_mib_value_arrive_whole(pair):
    key, value = "k" * 2**16, random.Random(0).randbytes(2**20 + 1) * 64
    pair[0].set(key, value)
    assert pair[1].get(key) == value


def test_values_cannot_outgrow_the_limits_in_steps(master):
    store = dist.HashStore()
    store.set("k", bytes(2**27))
    with pytest.raises(dist.DistStoreError, match="'k'.*128 MiB"):
        store.append("k", "x")
    with pytest.raises(dist.DistStoreError, match="a reply.*256 MiB"):
        store.multi_get(["k"] * 3)
    with pytest.raises(ValueError, match="a request.*256 MiB"):
        master.multi_set(["a", "b"], [store.get("k")] * 2)
