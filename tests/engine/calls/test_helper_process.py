from functools import partial

import pytest

from quintain.engine.calls.helper_process import Crashed, HelperProcess, TimedOut


def test_a_crash_or_a_hang_costs_only_its_own_call():
    evaluate = HelperProcess(partial(partial, eval), timeout=0.5)
    with pytest.raises(Crashed):
        evaluate("__import__('os')._exit(3)")
    with pytest.raises(TimedOut):
        evaluate("sum(range(10**15))")
    assert evaluate("6 * 7") == 42
