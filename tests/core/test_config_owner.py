"""A config object says what to build only if some class has it as its `Config`."""

import pytest

import reverie as rv


def test_a_config_that_no_class_has_is_refused():
    class Orphan(rv.Options):
        pass

    with pytest.raises(rv.ReverieError, match="No agent or model has `Config = Orphan`"):
        rv.train(Orphan(), "CartPole-v1")
