"""Whatever bytes come, the parser gives a sound message or says what is wrong."""

import base64
import copy
import json
import math
import random
import struct

import numpy as np
import pytest

from reverie.envs.bridge.messages import read_hello, read_step
from reverie.envs.bridge.wire import MAX_HELLO_BYTES, Malformed, Reader, encode
from tests.envs.bridge.clients import framed, hello, step

ROBOT = {
    "agents": 3,
    "observations": {"joints": {"shape": [2]}, "camera": {"shape": [2, 2, 1], "dtype": "uint8"}},
    "continuous": 1,
    "discrete": [2, 3],
}
HELLO = hello(robot=ROBOT) | {"token": "secret"}
BEHAVIOURS = read_hello(HELLO, "secret")
SEEN = {"joints": [0.5, -1], "camera": base64.b64encode(bytes([0, 1, 2, 255])).decode()}
REPORT = {"id": "a", "behaviour": "robot", "observation": SEEN, "reward": 1.5, "info": {"success": True}}
STEP = step(REPORT | {"mask": [1, 0, 0, 1, True]}, REPORT | {"end": "truncated"}, left=["b"])
ODD_VALUES = [
    *[None, True, 0, -1, 0.5, 2**31, 10**400, 1e39, math.nan, math.inf],
    *["", "a", "é\x1b[2J", "\ud800", "AAAA", "x" * 1000],
    *[[], [[]], [None], [0] * 5, [1e39, 0], [10**400, 0], [256] * 4, ["1", "2"], {}, {"": {}}, {"shape": []}],
]


def messages_in(data, generator):
    reader = Reader()
    position = 0
    while position < len(data):
        size = generator.randint(1, reader.missing)
        if (message := reader.feed(data[position : position + size])) is not None:
            yield message
        position += size


def mutated(message, generator):
    message = node = copy.deepcopy(message)
    while True:
        key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or generator.random() < 0.2:
            break
        node = node[key]
    if generator.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(generator.choice(ODD_VALUES))
    return message


def assert_sound(frame):
    for report in frame.endings + frame.decisions:
        assert BEHAVIOURS["robot"].observation_space.contains(report.obs)
        assert np.isfinite([*report.obs["joints"], np.float32(report.reward)]).all()
        mask = report.info.get("action_mask", np.ones(5, bool))
        assert mask.shape == (5,) and mask[:2].any() and mask[2:].any()


def assert_readable(error):
    assert str(error).isprintable() and len(str(error)) < 500


def test_a_worked_example():
    frame = read_step(STEP, BEHAVIOURS)
    (decision,), (ending,) = frame.decisions, frame.endings
    assert decision.obs["camera"].tolist() == [[[0], [1]], [[2], [255]]]
    assert decision.obs["joints"].tolist() == [0.5, -1]
    assert decision.info["action_mask"].tolist() == [True, False, False, True, True]
    assert (ending.end, ending.reward, ending.info, frame.left) == ("truncated", 1.5, {"success": 1}, ["b"])
    raw = SEEN | {"joints": base64.b64encode(struct.pack("<2f", 0.5, -1)).decode()}
    assert read_step(step(REPORT | {"observation": raw}), BEHAVIOURS).decisions[0].obs["joints"].tolist() == [
        0.5,
        -1,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_messages_survive_any_way_of_cutting_the_stream(seed):
    generator = random.Random(seed)
    sent = [generator.choice([HELLO, STEP, {}, {"text": "é☃" * generator.randrange(50)}]) for _ in range(30)]
    assert list(messages_in(b"".join(map(encode, sent)), generator)) == sent
    assert encode({"a": 1}) == b'\x07\x00\x00\x00{"a":1}'


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_field_is_sound_or_refused(seed):
    generator = random.Random(seed)
    refused = 0
    for _ in range(1000):
        try:
            assert_sound(read_step(json.loads(json.dumps(mutated(STEP, generator))), BEHAVIOURS))
        except Malformed as error:
            assert_readable(error)
            refused += 1
        try:
            for behaviour in read_hello(mutated(HELLO, generator), "secret").values():
                assert behaviour.action_space.contains(behaviour.action_space.sample())
                assert behaviour.observation_space is not None
        except Malformed as error:
            assert_readable(error)
            refused += 1
    assert 1000 < refused < 2000


@pytest.mark.parametrize("seed", range(3))
def test_changed_bytes_are_sound_or_refused(seed):
    generator = random.Random(seed)
    for _ in range(1000):
        data = bytearray(encode(STEP))
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            for message in messages_in(bytes(data), generator):
                assert_sound(read_step(message, BEHAVIOURS))
        except Malformed as error:
            assert_readable(error)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<I", MAX_HELLO_BYTES + 1), "65,537 bytes"),
        (struct.pack("<I", 0), "0 bytes"),
        (b"GET / HTTP/1.1\r\n", "announced a message"),
        (framed(b"[" * 50_000), "not JSON"),
        (framed(b"1" * 50_000), "not JSON"),
        (framed(b"\x80\x04N."), "not JSON"),
        (framed([1]), "must be an object"),
    ],
    ids=range(7),
)
def test_bad_frames_are_named(data, cause):
    with pytest.raises(Malformed, match=cause):
        list(messages_in(data, random.Random(0)))
