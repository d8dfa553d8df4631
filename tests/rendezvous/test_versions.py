"""Ranks of different releases must be able to tell each other so."""

import struct

import msgspec
import pytest

import zmqdist as dist
from zmqdist.host.process import Process


def test_the_announcement_of_another_release_is_understood():
    announcement = {
        "type": "PeerInfo",
        "rank": 1,
        "size": 2,
        "process": Process.current(),
        "settings": {"zmqdist's version": "0.1.0"},
        "payload": b"",
        "nonce": b"",
    }
    store, entry = dist.HashStore(), msgspec.msgpack.encode(announcement)
    store.set("zmqdist//init_process_group//0/log", struct.pack("<I", len(entry)) + entry)
    both = f"version: 0.1.0 on rank 1, {dist.__version__} on rank 0"
    with pytest.raises(dist.DistBackendError, match=both):
        dist.init_process_group(store=store, rank=0, world_size=2, timeout=5)
