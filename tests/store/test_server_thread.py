import threading

from zmqdist.store.server import Server


def test_the_server_shadows_nothing_of_its_base_class():
    """Python 3.13 gave Thread an attribute `_handle`, which hid a method of that name."""
    own = {name for name in vars(Server) if not name.startswith("__")} - {"run"}
    assert not own & set(dir(threading.Thread()))
