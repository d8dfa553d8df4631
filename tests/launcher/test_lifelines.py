import contextlib
import os
import select

from zmqdist.launcher import lifelines


def test_lifelines_share_descriptors_and_hang_up_only_with_the_launcher(monkeypatch):
    monkeypatch.setattr(lifelines, "MAX_RANKS", 10)  # as under a small somaxconn
    with contextlib.ExitStack() as stack:
        before = len(os.listdir("/proc/self/fd"))
        launcher = stack.enter_context(contextlib.closing(lifelines.Lifelines()))
        first, *others = ends = [stack.enter_context(launcher.new()) for _ in range(30)]
        assert len(os.listdir("/proc/self/fd")) <= before + len(ends) + 3
        poller = select.poll()
        for end in others:
            poller.register(end, select.POLLIN)
        first.close()
        assert poller.poll(0) == []
        launcher.close()
        assert len(poller.poll(0)) == len(others)
