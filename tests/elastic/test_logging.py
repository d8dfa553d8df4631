import logging

from zmqdist.elastic.utils.logging import get_logger


def test_a_logger_is_named_for_the_calling_module_unless_told_otherwise():
    assert get_logger() is get_logger(None) is logging.getLogger(__name__)
    assert get_logger("other").name == "other"
