"""Reading endpoints, and who may bind or reach an ipc path."""

import contextlib
import os
import socket

import pytest

from zmqdist import DistNetworkError
from zmqdist.wire import endpoint
from zmqdist.wire.channels import Router


@pytest.mark.parametrize(
    ("typed", "parsed"),
    [
        (" TCP://LocalHost:80 ", "tcp://127.0.0.1:80"),
        ("tcp://[::1]:80", "tcp://[::1]:80"),
        ("tcp://*:0", "tcp://0.0.0.0:0"),
        ("ipc:///a/../b", "ipc:///b"),
    ],
)
def test_endpoints_are_put_in_one_form(typed, parsed):
    assert endpoint.parse(typed) == parsed


@pytest.mark.parametrize(
    "typed",
    ["", "tcp://:80", "tcp://127.0.0.1:x", "tcp://127.0.0.1:65536", "ipc://", "ipc://@abstract"],
)
def test_a_malformed_endpoint_is_shown_the_right_forms(typed):
    with pytest.raises(ValueError, match="tcp://HOST:PORT or ipc:///PATH"):
        endpoint.parse(typed)


def test_a_path_too_long_for_a_socket_is_refused(monkeypatch):
    monkeypatch.setenv("ZMQDIST_RUNTIME_DIR", "/" + "d" * 100)
    with pytest.raises(ValueError, match="107 bytes; set ZMQDIST_RUNTIME_DIR"):
        endpoint.private()


def test_a_host_that_cannot_be_resolved_is_named(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror("no resolver")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(DistNetworkError, match="'node7'.*127.0.0.1"):
        endpoint.tcp("node7", 80)


def test_a_private_socket_is_owner_only_and_leaves_nothing(folder):
    with contextlib.closing(Router(endpoint.private())) as router:
        path = endpoint.ipc_path(router.endpoint)
        assert os.stat(path).st_mode & 0o777 == 0o600
        assert os.stat(os.path.dirname(path)).st_mode & 0o777 == 0o700
    assert list(folder.iterdir()) == []


def test_a_live_path_is_not_taken_over_but_a_dead_one_is(folder):
    address = f"ipc://{folder}/socket"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{folder}/socket")
        other.listen()
        with pytest.raises(endpoint.AddressInUseError):
            Router(address)
    with contextlib.closing(Router(address)), pytest.raises(endpoint.AddressInUseError):
        Router(address)
    assert list(folder.iterdir()) == []


def test_a_regular_file_is_not_replaced(folder):
    (folder / "notes").write_text("precious")
    with pytest.raises(DistNetworkError, match="notes: it exists and is not a socket"):
        Router(f"ipc://{folder}/notes")
    assert [path.read_text() for path in folder.iterdir()] == ["precious"]


def test_a_socket_of_another_user_is_refused(folder, monkeypatch):
    with contextlib.closing(Router(f"ipc://{folder}/socket")) as router:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(DistNetworkError, match="belongs to another user"):
            endpoint.check_owner(router.endpoint)
