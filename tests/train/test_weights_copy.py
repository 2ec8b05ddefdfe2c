import signal

import pytest

from fastlm.train.weights_copy import uninterrupted


def test_ctrl_c_waits_for_the_end_of_an_uninterrupted_block():
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert steps == ["finished"]
