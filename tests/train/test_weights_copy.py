import signal

import pytest

from fastlm.train.weights_copy import uninterrupted


@pytest.fixture
def ctrl_c_raises():
    # A shell starts its background jobs with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_ctrl_c_waits_for_the_end_of_an_uninterrupted_block(ctrl_c_raises):
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert steps == ["finished"]
