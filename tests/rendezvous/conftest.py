from tests.store.conftest import background, folder, script

__all__ = ["background", "folder", "script"]
