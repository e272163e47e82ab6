import codecs

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import reverie as rv
from reverie.core import tree
from reverie.experiment.demos import Demos
from reverie.storage import logs
from reverie.storage.logged_actions import find_glitch
from reverie.storage.logs import Columns
from reverie.storage.trajectories import as_ticks, assign_to_slots, filled_replay, replay_for
from tests.quick import read_demos

COLUMNS = {"obs": ["Tank level", "T"], "action": "u", "reward": "r", "episode": "batch", "terminated": "trip"}
CLEAN = """time,batch,Tank level,T,t,u,r,trip,wear
08:00,A,1.5,20,0,0.25,-1,0,1
08:01,A,2.5,21,1,0.5,-2,0,0
08:02,A,3.5,22,2,0.75,-3,0,0
08:03,B,4.5,23,3,-0.5,-4,0,2
08:04,B,1005.5,24,4,0,-5,1,3
"""
# Each piece's levels, actions, rewards and conts. A terminal state repeats the one before.
PIECES = [
    ([1.5, 2.5, 3.5], [0.25, 0.5], [-1, -2], [1, 1]),
    ([4.5, 1005.5, 1005.5], [-0.5, 0], [-4, -5], [1, 0]),
]
SPEC = rv.Spec(observation_space=Box(-np.inf, np.inf, (2,)), action_space=Box(-1, 1, (1,)))


def saved(tmp_path, text):
    path = tmp_path / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def pieces(source, spec=SPEC, **columns):
    found = read_demos(source, spec, **COLUMNS | columns)
    return [
        (each.obs[:, 0].tolist(), each.action[:, 0].tolist(), each.reward.tolist(), each.cont.tolist())
        for each in found
    ]


def german(text):
    return text.replace(",", ";").replace(".", ",")


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": german(CLEAN),
    "grouped thousands": german(CLEAN).replace("1005,5", "1.005,5"),
    "tabs in UTF-16": codecs.BOM_UTF16_LE
    + CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16-le"),
    "a title": "Reaktor \N{DEGREE SIGN}C, Juni\n\n".encode("windows-1252") + CLEAN.encode(),
    "empty rows": CLEAN.replace("\n", "\n,,,,,,,,\n\n"),
    "other letter case": CLEAN.replace("Tank level", "TANK LEVEL ").replace("batch", "Batch"),
    "words for flags": CLEAN.replace("-5,1", "-5,TRUE").replace("-1,0", "-1,False"),
    "a repeated header": CLEAN.replace("08:03", CLEAN.partition("\n")[0] + "\n08:03"),
    "quotes and a typographic minus": CLEAN.replace("1.5", '"1.5"').replace("-4", "\N{MINUS SIGN}4"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows_at_once", [2, 100])
def test_a_log_as_spreadsheets_save_it_gives_its_steps(form, rows_at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "ROWS_AT_ONCE", rows_at_once)
    assert pieces(saved(tmp_path, FORMS[form])) == PIECES


@pytest.mark.parametrize("read", [pd.read_csv, lambda path: pd.read_csv(path, dtype=str)])
def test_a_dataframe_gives_what_its_file_does(read, tmp_path):
    frame = read(saved(tmp_path, CLEAN))
    assert pieces(frame) == pieces(frame.convert_dtypes()) == pieces(frame.to_dict("list")) == PIECES


def test_a_name_takes_the_column_of_its_own_letter_case(tmp_path):
    first = read_demos(saved(tmp_path, CLEAN), SPEC, **COLUMNS | {"obs": "T,t"})[0]
    assert first.obs.tolist() == [[20, 0], [21, 1], [22, 2]]


def test_a_cost_belongs_to_the_step_that_its_row_begins(tmp_path):
    spec = rv.Spec(**vars(SPEC) | {"info_keys": ["heat"], "cost_key": "heat"})
    found = read_demos(saved(tmp_path, CLEAN), spec, **COLUMNS, cost="wear")
    assert filled_replay(found, spec).everything().cost.flatten().tolist() == [1, 0, 2, 3]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (",3,3", [([1, 2], [0.125]), ([4, 5], [0.5])]),
        ("nan,3,3", [([1, 2], [0.125]), ([4, 5], [0.5])]),
        ("3,,3", [([1, 2, 3], [0.125, 0.25]), ([4, 5], [0.5])]),
        ("3,0.3", [([1, 2, 3], [0.125, 0.25]), ([4, 5], [0.5])]),
    ],
)
@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_an_empty_cell_breaks_the_episode_and_is_counted(row, expected, read, tmp_path):
    path = saved(tmp_path, f"x,u,r\n1,0.125,1\n2,0.25,2\n{row}\n4,0.5,4\n5,0.75,5\n")
    demos = Demos(read(path), Columns(obs="x", action="u", reward="r"))
    found = demos.read(demos.spec(may_choose=False, outcomes=True), outcomes=True)
    assert [(each.obs.flatten().tolist(), each.action.flatten().tolist()) for each in found] == expected
    assert demos.describe(found).endswith("breaks the episode there: 1")


def test_an_end_that_is_marked_on_a_row_without_an_action_is_a_termination(tmp_path):
    text = CLEAN.replace("0.75,-3,0", ",,1")
    assert pieces(saved(tmp_path, text))[0] == ([1.5, 2.5, 3.5], [0.25, 0.5], [-1, -2], [1, 0])


def test_the_steps_are_those_of_a_plain_walk_through_the_rows():
    generator = np.random.default_rng(0)
    for _ in range(20):
        frame = pd.DataFrame({name: generator.uniform(-1, 1, 60).astype(np.float32) for name in "xyur"})
        frame = frame.mask(generator.random(frame.shape) < 0.02)
        frame["batch"] = (generator.random(60) < 0.08).cumsum()
        frame["trip"] = (generator.random(60) < 0.05) & frame["u"].notna()
        expected = []
        for row, after in zip(frame.itertuples(), [*frame.iloc[1:].itertuples(), None], strict=True):
            goes_on = after and after.batch == row.batch and not np.isnan([after.x, after.y]).any()
            if not np.isnan([row.x, row.y, row.u, row.r]).any() and (row.trip or goes_on):
                expected.append([row.x, row.u, row.r, not row.trip, row.x if row.trip else after.x])
        data = filled_replay(read_demos(frame, SPEC, **COLUMNS | {"obs": "x,y"}), SPEC).everything()
        found = torch.cat([data.obs[:, :1], data.action, data.reward, data.cont, data.next_obs[:, :1]], dim=1)
        np.testing.assert_array_equal(found, np.array(expected, np.float32))


@pytest.mark.parametrize(
    ("actions", "options", "expected"),
    [
        ({"u": [0.5, -0.25, 0.125, 9]}, {}, Box(-0.25, 0.5, (1,))),
        ({"u": [1, 2, 3, 1]}, {}, Discrete(3, start=1)),
        ({"u": ["on", "OFF", "on", "on"]}, {}, Discrete(2)),
        ({"u": [1, 2, 3, 1]}, {"discrete": False}, Box(1, 3, (1,))),
        ({"u": [0, 5, 10, 0]}, {}, Box(0, 10, (1,))),
        ({"u": [0, 1, 0, 1], "w": [3, 4, 5, 3]}, {}, MultiDiscrete([2, 3], start=[0, 3])),
    ],
)
def test_the_actions_are_those_that_were_logged(actions, options, expected):
    frame = pd.DataFrame({"x": range(4), "r": 0.0} | actions)
    spec = Demos(frame, Columns(obs="x", action=list(actions), reward="r", **options)).spec(
        True, outcomes=True
    )
    assert (spec.action_space, spec.observation_space.shape, spec.max_episode_steps) == (expected, (1,), 4)


def test_columns_fill_the_leaves_of_an_envs_space_in_turn(tmp_path):
    space = Dict(level=Box(0, 2000, (1,)), stage=Discrete(5))
    spec = rv.Spec(observation_space=space, action_space=SPEC.action_space)
    first = read_demos(saved(tmp_path, CLEAN), spec, **COLUMNS | {"obs": ["Tank level", "t"]})[0]
    assert (first.obs["level"].flatten().tolist(), first.obs["stage"].tolist()) == (
        [1.5, 2.5, 3.5],
        [0, 1, 2],
    )


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CLEAN, {"obs": ["Tank_lvl", "T"]}, "it lacks Tank_lvl. For Tank_lvl, did you mean 'Tank level'"),
        (CLEAN, {"reward": "profit"}, "it lacks profit. It has: time, batch, Tank level"),
        (CLEAN.replace("2.5", "offline"), {}, "line 3: the Tank level 'offline' is not a number"),
        (CLEAN.replace("2.5", "2.5 m"), {}, "line 3: the Tank level '2.5 m' is not a number"),
        (CLEAN.replace("2.5", "1e999"), {}, "line 3: the Tank level '1e999' is not a number"),
        (CLEAN.replace("2.5", "1e99"), {}, "line 3: the Tank level 1e.99 is too large"),
        (CLEAN.replace("-0.5", "-1.5"), {}, r"line 5: the action is \[-1.5\], outside the env's space"),
        (CLEAN, {"time": "time"}, "line 2: the time '08:00' is no number, and no time such as"),
        (CLEAN, {"action": ["u", "u"]}, "u is named twice"),
        (CLEAN, {"obs": "T"}, "columns names 1 for the observation, but .* has 2 numbers"),
        (CLEAN, {"reward": None}, "names no reward"),
        (CLEAN, {"episode": "time"}, "nearly each has another time"),
        ("x;y;u;r;batch;trip\n1.234;1;0;1;1;0\n", {"obs": "x,y"}, "line 2: .* with --columns.decimal point"),
        (
            "x,y,u,r,batch,trip\n" + "1,1,0,1,A,0\n1,1,0,1,B,0\n" * 3,
            {"obs": "x,y"},
            "take turns. Sort it by batch",
        ),
        ("x,y,u,r,batch,trip\n" + "1,1,0,,A,0\n" * 3, {"obs": "x,y"}, "The column r is empty in 3"),
        (CLEAN.partition("\n")[0], {}, "has a header, but no rows"),
    ],
)
def test_a_fault_is_named(text, columns, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        pieces(saved(tmp_path, text), **columns)


def test_a_fault_of_a_dataframe_is_named(tmp_path):
    frame = pd.read_csv(saved(tmp_path, CLEAN.replace("2.5", "offline")))
    with pytest.raises(rv.ReverieError, match="row 1: the Tank level 'offline' is not a number"):
        pieces(frame)
    with pytest.raises(rv.ReverieError, match="did you mean 'batch'"):
        pieces(frame, episode="batches")
    with pytest.raises(rv.ReverieError, match="A table needs columns"):
        read_demos(frame, SPEC)


def steady_log(**changes):
    steam = np.random.default_rng(0).uniform(2200, 5600, 600)
    return pd.DataFrame({"x": 0.0, "u": steam, "r": 0.0} | changes)


def steps_of(source, **columns):
    demos = Demos(source, Columns(obs="x", action="u", reward="r", **columns))
    return [len(each) for each in demos.read(demos.spec(True, outcomes=True), outcomes=True)]


@pytest.mark.parametrize("code", [9999, -9999, 0, 1e9])
def test_a_glitch_does_not_stretch_the_range_of_the_actions(code):
    frame = steady_log()
    frame.loc[[7, 300, 301], "u"] = code
    with pytest.raises(rv.ReverieError, match=r"row 7: the u \S+ lies far from all others"):
        steps_of(frame)
    arrays = {"observations": frame[["x"]].to_numpy(), "actions": frame[["u"]].to_numpy()}
    with pytest.raises(rv.ReverieError, match="row 7 of its actions lies far from all others"):
        Demos(arrays, Columns()).spec(True, outcomes=False)


@pytest.mark.parametrize("draw", ["normal", "uniform", "laplace", "settings", "seldom"])
def test_usual_actions_are_no_glitches(draw):
    for seed in range(20):
        generator = np.random.default_rng(seed)
        own = {
            "settings": generator.choice([0, 50, 100], 5000, p=[0.5, 0.495, 0.005]),
            "seldom": generator.choice([0, 100], 5000, p=[0.995, 0.005]),
            "laplace": generator.laplace(size=5000).clip(-6, 6),
        }
        taken = own[draw] if draw in own else getattr(generator, draw)(size=5000)
        assert find_glitch(taken.astype(np.float32)[:, None]) is None


def test_a_column_that_is_filled_in_only_now_and_then_loses_no_rows_unseen():
    seldom = np.where(np.arange(600) % 200 == 199, 1, np.nan)
    assert steps_of(steady_log(trip=seldom), terminated="trip") == [200] * 3
    with pytest.raises(rv.ReverieError, match="its c is often empty, and never 0"):
        steps_of(steady_log(c=np.where(np.arange(600) % 4, 1, np.nan)), cost="c")
    with pytest.raises(
        rv.ReverieError, match=r"only 2 of its 600 rows make a step\. The column r is empty in 597"
    ):
        steps_of(steady_log(r=seldom))
    with pytest.raises(rv.ReverieError, match="row 0: the trip 3 is neither true nor false"):
        steps_of(steady_log(trip=3), terminated="trip")


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("zone", ["numbers", None, "Europe/Berlin"])
def test_a_time_column_shows_pauses_and_a_wrong_order(zone, in_a_file, tmp_path):
    seconds = 1.8e9 + 60 * np.arange(600) + 3600 * (np.arange(600) >= 400)
    times = seconds if zone == "numbers" else pd.to_datetime(seconds, unit="s").tz_localize(zone)
    frame = steady_log(when=times)

    def source(rows):
        return saved(tmp_path, rows.to_csv(index=False)) if in_a_file else rows

    assert steps_of(source(frame), time="when") == [399, 199]
    with pytest.raises(rv.ReverieError, match="Sort it, oldest first"):
        steps_of(source(frame[::-1]), time="when")


@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_a_log_past_the_limit_is_refused(read, tmp_path, monkeypatch):
    assert logs.MOST_ROWS > 10_000_000
    monkeypatch.setattr(logs, "MOST_ROWS", 4)
    with pytest.raises(rv.ReverieError, match="over 4 rows, which is the limit"):
        pieces(read(saved(tmp_path, CLEAN)))


@pytest.mark.parametrize(("slots", "frames"), [(1, 1), (3, 1), (2, 3)])
def test_a_replay_that_is_filled_in_bulk_is_as_one_filled_tick_by_tick(slots, frames, monkeypatch):
    monkeypatch.setattr("reverie.storage.trajectories.NUMBERS_AT_ONCE", 200)
    shape = (frames, 2) if frames > 1 else (2,)
    spec = rv.Spec(
        **vars(SPEC) | {"observation_space": Box(-9, 9, shape), "num_envs": slots, "frame_stack": frames}
    )
    lengths = [7, 1, 12, 3, 9]
    episodes = [
        {"obs": torch.randn(n + 1, 2), "actions": torch.rand(n, 1), "rewards": torch.randn(n)}
        for n in lengths
    ]
    found = read_demos(episodes, spec)
    slow = replay_for(found, spec)
    for block in as_ticks(assign_to_slots(found, slots), spec):
        for tick in range(len(block[1].ready)):
            slow.add(*tree.map_leaves(lambda leaf, tick=tick: leaf[tick], block))
    fast = filled_replay(found, spec)
    torch.testing.assert_close(fast.state_dict(), slow.state_dict(), rtol=0, atol=0)
    assert sorted(fast.episodes()[2].tolist()) == sorted(lengths)
