"""A user's parts through train, load, resume and eval."""

import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import reverie as rv
from reverie.cli.main import main
from reverie.experiment import tensor_file
from tests.experiment import helpers
from tests.experiment.helpers import assert_same_run, stop_at, tiny
from tests.experiment.own_parts import Encoder, OwnAgent, OwnConfig, OwnFlow, Walk, write_module
from tests.quick import long, train, train_briefly

OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)


class OwnReplay(rv.Replay):
    pass


@pytest.fixture
def forget_module(tmp_path, monkeypatch):
    """Writes the module `mine`. The function forgets it, and returns the mark of its next import."""
    mark = write_module(tmp_path, "mine")
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        sys.modules.pop("mine", None)
        mark.unlink(missing_ok=True)
        return mark

    yield forget
    forget()


def assert_same_policy(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert np.array_equal(first.predict(OBSERVATIONS), second.predict(OBSERVATIONS))


def test_a_part_by_name_needs_nothing_to_load(tmp_path):
    run = train_briefly(tmp_path, env=Walk, encoder={"name": "mlp", "hidden": [5]})
    assert_same_policy(run.policy, rv.load(tmp_path))
    with pytest.raises(rv.ReverieError, match="cannot be changed on loading"):
        rv.load(tmp_path, encoder="identity")
    with pytest.raises(rv.ReverieError, match="Did you mean 'encoder'"):
        rv.load(tmp_path, encodr="mlp")


def test_only_the_commands_and_resume_import_a_stored_name(tmp_path, forget_module, capsys):
    out = tmp_path / "run"
    run = train_briefly(out, env="mine:Walk", encoder="mine:Encoder", **{"encoder.width": 3})
    mark = forget_module()
    with pytest.raises(rv.ReverieError, match="encoder="):
        rv.load(out)
    policy = rv.load(out, encoder=Encoder)
    assert_same_policy(run.policy, policy)
    with pytest.raises(rv.ReverieError, match="env="):
        rv.evaluate(policy)
    assert not mark.exists()
    assert_same_policy(run.policy, rv.load(out, encoder="mine:Encoder"))

    for words in (["eval", str(out)], ["resume", str(out), "--steps", "16"]):
        capsys.readouterr()
        forget_module()
        assert main(words) == 0
        printed = capsys.readouterr().out
        assert "Importing mine:Encoder" in printed
        assert "Importing mine:Walk" in printed
        assert mark.exists()


def test_loading_imports_no_name_that_an_edited_file_holds(tmp_path, forget_module):
    file = train_briefly(tmp_path / "run", env=Walk).path / "policy.safetensors"
    state = tensor_file.load(file, "policy")
    state["settings"]["encoder"] = "mine:Encoder"
    tensor_file.save(file, "policy", state)
    mark = forget_module()
    with pytest.raises(rv.ReverieError, match="never imports"):
        rv.load(file)
    assert not mark.exists()


def local_class():
    class Local(Encoder):
        pass

    return Local


def built_encoder():
    torch.manual_seed(1)
    return Encoder(Box(-1, 1, (2,)))


@pytest.mark.parametrize("make", [long(local_class), built_encoder])
def test_a_part_that_is_an_object_must_be_given_again(tmp_path, make, capsys):
    train(tmp_path / "whole", env=Walk, encoder=make())
    out = train(tmp_path / "cut", env=Walk, encoder=make(), callbacks=[stop_at(60)]).path
    for call in (rv.load, rv.resume):
        with pytest.raises(rv.ReverieError, match="encoder="):
            call(out)
    assert main(["eval", str(out)]) == 2
    assert "encoder=" in capsys.readouterr().err
    run = rv.resume(out, encoder=make())
    assert_same_run(tmp_path / "whole", out)
    assert_same_policy(run.policy, rv.load(out, encoder=make()))


def test_a_part_that_does_not_fit_the_weights_is_refused(tmp_path):
    train_briefly(tmp_path, env=Walk, encoder=built_encoder())
    other = Encoder(Box(-1, 1, (2,)), width=2)
    with pytest.raises(rv.ReverieError, match="does not fit"):
        rv.load(tmp_path, encoder=other)
    with pytest.raises(rv.ReverieError, match="does not fit"):
        rv.resume(tmp_path, encoder=other, steps=200)


@pytest.mark.long
def test_a_part_of_a_part_is_passed_by_its_dotted_name(tmp_path):
    inner = {"learner.encoder": Encoder}
    run = train(tmp_path, "dyna", Walk, steps=40, **inner)
    with pytest.raises(rv.ReverieError, match="as encoder="):
        rv.load(tmp_path)
    assert_same_policy(run.policy, rv.load(tmp_path, **inner))
    assert rv.resume(tmp_path, steps=48).summary["steps"] == 48


def test_loading_needs_no_storage(tmp_path):
    run = train_briefly(tmp_path, "dqn", Walk, storage=OwnReplay)
    assert_same_policy(run.policy, rv.load(tmp_path))


@pytest.mark.parametrize("agent", [OwnAgent, OwnConfig(gamma=0.9), "tests.experiment.own_parts:OwnAgent"])
@pytest.mark.matrix(every=3)
def test_an_own_agent_and_flow_resume_exactly(tmp_path, agent):
    rv.train(agent, Walk, out=tmp_path / "whole", **tiny(flow=OwnFlow))
    rv.train(agent, Walk, out=tmp_path / "cut", callbacks=[stop_at(70)], **tiny(flow=OwnFlow))
    run = rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", run.path)
    assert [row["lessons"] for row in helpers.rows(run.path) if "lessons" in row] == [1, 2, 3]
    with pytest.raises(rv.ReverieError, match="agent="):
        rv.load(run.path)
    assert_same_policy(run.policy, rv.load(run.path, agent=OwnAgent))
