from decimal import Decimal

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple, flatten

from reverie.core import spaces
from reverie.core.errors import ReverieError
from tests.core.example_spaces import SPACES


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_a_member_survives_the_trip_through_arrays(space):
    space.seed(0)
    member = space.sample()
    back = spaces.from_arrays(space, spaces.to_arrays(space, member))
    assert back in space
    np.testing.assert_allclose(flatten(space, back), flatten(space, member), rtol=1e-6)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_blanks_are_members_alone_and_stacked(space):
    blanks = spaces.blank_arrays(space, 4)
    assert spaces.from_arrays(space, spaces.map_space(lambda _, rows: rows[0], space, blanks)) in space
    stacked = spaces.stacked(space, 4)
    assert spaces.from_arrays(stacked, blanks) in stacked


def test_dicts_are_read_by_key():
    space = Dict([("b", Discrete(9)), ("a", Discrete(9))])
    assert spaces.to_arrays(space, {"a": 1, "b": 2}) == {"a": 1, "b": 2}
    assert [path for path, _ in spaces.leaves(space)] == [("a",), ("b",)]


def test_a_float64_bound_that_rounds_outwards_is_pulled_back():
    space = Box(-0.1, 0.1, (1,), np.float64)
    assert spaces.from_arrays(space, np.float32([0.1])).tolist() == [0.1]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Discrete(3), 1.5, "1.5 cannot be held"),
        (Box(0, 255, (1,), np.uint8), [256], "256 cannot be held"),
        (Box(0, 1, (1,)), None, "not made of numbers"),
        (Dict({"a": Discrete(2)}), {"b": 0}, "lacks 'a'"),
        (Dict({"a": Discrete(2)}), [0], "is a list"),
        (Tuple([Discrete(2)] * 2), (0,), "lacks '1'"),
    ],
)
def test_a_value_that_would_be_mangled_is_refused(space, value, message):
    with pytest.raises(ReverieError, match=message):
        spaces.to_arrays(space, value)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict({"name": Text(5)}), r"\['name'\] is a Text"),
        (Dict({}), "empty"),
        (Dict({"a": Discrete(2), "b": Dict({})}), r"\['b'\] is empty"),
        (Dict({1: Discrete(2)}), "not a string"),
        (Dict([(1, Discrete(2)), ("a", Discrete(2))]), "not a string"),
    ],
)
def test_an_unsupported_space_is_named(space, message):
    with pytest.raises(ReverieError, match=message):
        spaces.check_supported(space, "observation")


@pytest.mark.parametrize("first", [1.5, np.float32(1.5), np.array(1.5), Decimal("1.5")], ids=repr)
def test_an_array_of_objects_that_are_numbers_is_taken(first):
    row = np.array([first, True, 3], dtype=object)
    found = spaces.to_arrays(Box(0, 9, (3,)), row)
    np.testing.assert_array_equal(found, np.array([1.5, 1, 3], np.float32), strict=True)


@pytest.mark.parametrize("other", [None, "1.5", 1j, [1, 2]], ids=repr)
def test_an_array_of_other_objects_is_refused(other):
    with pytest.raises(ReverieError, match="does not fit its space"):
        spaces.to_arrays(Box(0, 9, (2,)), np.array([1.0, other], dtype=object))
