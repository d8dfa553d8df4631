from tests.store.conftest import background, folder, master, pair, script

__all__ = ["background", "folder", "master", "pair", "script"]
