import json

import numpy as np
import pandas as pd
import pytest

import reverie as rv
from benchmarks import plants
from reverie.cli.main import main
from reverie.models import fitted_q

COLUMNS = {"obs": "x", "action": "u", "reward": "r", "cost": "c", "episode": "batch"}
GAMMA = 0.9
STEPS = 10


@pytest.fixture(autouse=True)
def briefly(request, monkeypatch):
    if not request.node.get_closest_marker("long"):
        monkeypatch.setattr(fitted_q, "FEWEST_UPDATES", 1000)
        monkeypatch.setattr(fitted_q, "HIDDEN", (32, 32))


def linear_log(most=1.0):
    """x' = x / 2 + u from x = 0, with the reward x + u and the cost u^2. Each episode has a last row more."""
    generator = np.random.default_rng(0)
    rows = []
    for batch in range(200):
        x = 0.0
        for _ in range(STEPS + 1):
            u = generator.uniform(-1, most if x < 0.1 else 1)
            rows.append((batch, x, u, x + u, u * u))
            x = x / 2 + u
    return pd.DataFrame(rows, columns=["batch", "x", "u", "r", "c"])


def test_the_estimate_is_the_discounted_return_over_the_logs_own_steps():
    log = linear_log()
    estimate = rv.estimate(lambda obs: [0.4], log, columns=COLUMNS, gamma=GAMMA)
    true = sum(GAMMA**t * (0.4 * (2 - 2 * 0.5**t) + 0.4) for t in range(STEPS))
    assert estimate.estimated_return == pytest.approx(true, rel=0.05)
    assert estimate.estimated_cost == pytest.approx(STEPS * 0.4**2, rel=0.15)
    taken = log.assign(t=log.groupby("batch").cumcount()).query(f"t < {STEPS}")
    assert estimate.log_return == pytest.approx((GAMMA**taken.t * taken.r).sum() / 200, abs=1e-4)
    assert estimate.log_cost == pytest.approx(taken.c.sum() / 200, rel=1e-4)
    assert (estimate.horizon, estimate.leaves_data) == (STEPS, False)
    assert str(estimate).startswith("Estimate, not measured")


def test_a_termination_ends_the_value():
    """Action 1 earns 1 and ends the episode; action 0 earns 0.5 and goes on."""
    action = np.random.default_rng(0).integers(2, size=2000)
    log = pd.DataFrame({"x": 0.0, "u": action, "r": 0.5 + action / 2, "end": action})
    columns = {"obs": "x", "action": "u", "reward": "r", "terminated": "end"}
    estimate = rv.estimate(
        lambda obs: 1, log.iloc[: 1 + np.flatnonzero(action)[-1]], columns=columns, gamma=0.5
    )
    assert estimate.estimated_return == pytest.approx(1, abs=0.02)
    assert estimate.estimated_cost is None


def test_it_says_when_the_policy_leaves_the_data():
    log = linear_log(most=0.3)
    inside, outside = (rv.estimate(lambda obs, u=u: [u], log, columns=COLUMNS) for u in (-0.2, 0.9))
    assert inside.outside_data < 0.02
    assert outside.outside_data == pytest.approx((log.x < 0.1).mean(), abs=0.1)
    assert "do not trust the estimate" in str(outside)


def test_an_error_code_among_the_rewards_does_not_move_the_estimate():
    log = linear_log()
    clean = rv.estimate(lambda obs: [0.4], log, columns=COLUMNS, gamma=GAMMA)
    log.loc[7, "r"] = -999999
    estimate = rv.estimate(lambda obs: [0.4], log, columns=COLUMNS, gamma=GAMMA)
    assert estimate.estimated_return == pytest.approx(clean.estimated_return, rel=0.05)


def test_a_run_with_no_env_ends_with_an_estimate_and_no_score(tmp_path, capsys):
    linear_log().to_csv(tmp_path / "log.csv")
    options = {"hidden": [8], "steps": 100, "gamma": GAMMA, "capture": False, "out": tmp_path / "run"}
    summary = rv.train("iql", demos=tmp_path / "log.csv", columns=COLUMNS, **options).summary
    assert summary["eval_return"] is None
    assert "Estimate, not measured" in (tmp_path / "run" / "train.log").read_text()
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--demos", str(tmp_path / "log.csv"), "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["log_return"] == pytest.approx(summary["estimate"]["log_return"])
    assert again["estimated_return"] == pytest.approx(summary["estimate"]["estimated_return"], abs=0.3)


def test_a_policy_with_a_memory_gets_no_estimate(tmp_path):
    options = {"hidden": [8], "steps": 2, "memory": "gru", "capture": False, "out": tmp_path}
    with pytest.warns(rv.ReverieWarning, match="no estimate with images, or with a memory"):
        assert "estimate" not in rv.train("iql", demos=linear_log(), columns=COLUMNS, **options).summary


@pytest.mark.long
def test_the_estimate_ranks_five_controllers_as_the_plant_does():
    measures = plants.ranking(0).measures
    for kind in ("true", "estimate"):
        values = [measures[f"{kind} {number}"] for number in range(5)]
        assert values == sorted(values)
