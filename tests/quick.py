"""Ways to keep `make test` short."""

from functools import partial

import pytest

from reverie.experiment.demos import Demos
from reverie.storage.logs import Columns
from tests.experiment import helpers

# For a tiny run that is only a fixture, recording its steps for the compiler takes longer than running them.
tiny = partial(helpers.tiny, capture=False)
train = partial(helpers.train, capture=False)
train_words = partial(helpers.train_words, capture=False)
# For a run of which only the files matter.
train_briefly = partial(train, steps=8, eval_episodes=0)


def long(*values):
    """A case that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def long_except(quick, values):
    return [value if value in quick else long(value) for value in values]


def read_demos(source, spec, outcomes=True, **columns):
    return Demos(source, Columns(**columns)).read(spec, outcomes=outcomes)
