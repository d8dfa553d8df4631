import pytest

import zmqdist as dist


def test_a_closures_traceback_shows_its_file_and_source_after_launch_and_rpc():
    def work():
        dist.rpc.init_rpc("solo")
        dist.rpc.rpc_sync("solo", lambda: {}["the missing key"])

    with pytest.raises(dist.ProcessFailedError) as raised:
        dist.launch(work, 1)
    assert str(raised.value).count(f'File "{__file__}"') == 2
    assert str(raised.value).count('lambda: {}["the missing key"]') == 2
