"""Real processes that are killed, stopped, starved of disk or run twice."""

import signal

import pytest

import reverie as rv
from reverie.cli.main import main
from tests.experiment import helpers, processes
from tests.experiment.helpers import assert_same_run, checkpoint_steps, summary, train, train_words
from tests.experiment.own_parts import Walk
from tests.experiment.processes import in_process
from tests.quick import long

TRIPWIRE = "tests.experiment.own_parts:walk_with_tripwire"
EXIT_STATUS = {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGHUP: 129}
QUICK = [
    ("ppo", "CartPole-v1", signal.SIGKILL),
    ("dyna", "gym/Pendulum-v1", signal.SIGTERM),
]
TASKS = {"ppo": "CartPole-v1", "dqn": "CartPole-v1", "sac": "Pendulum-v1", "dyna": "Pendulum-v1"}
WIDE = [long("ppo", "gym/Pendulum-v1", signal.SIGINT)] + [
    long(agent, prefix + env, number)
    for agent, env in TASKS.items()
    for prefix in ("", "gym/")
    for number in EXIT_STATUS
    if (agent, prefix + env, number) not in QUICK
]


@pytest.fixture(scope="module")
def untripped(tmp_path_factory):
    return train(tmp_path_factory.mktemp("untripped"), env=TRIPWIRE).path


@pytest.mark.parametrize(("agent", "env", "number"), QUICK + WIDE)
def test_a_stopped_process_resumes_bit_for_bit(tmp_path, agent, env, number):
    options = {"num_envs": 2, "frame_stack": 3, "max_episode_steps": 23, "steps": 200}
    options |= {"checkpoint_every": 70, "eval_every": 50}
    train(tmp_path / "whole", agent, env, **options)

    ending = in_process(processes.train_until_signal, tmp_path / "cut", agent, env, number, 110, **options)
    assert ending.status == EXIT_STATUS[number], ending.output
    saved_at = checkpoint_steps(tmp_path / "cut")[-1]
    if number == signal.SIGKILL:
        assert helpers.rows(tmp_path / "cut")[-1]["steps"] > saved_at
    else:
        assert 110 <= saved_at < 200

    assert rv.resume(tmp_path / "cut").summary["resumed_from"] == saved_at
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("number", [signal.SIGINT, long(signal.SIGTERM), long(signal.SIGHUP)])
def test_the_command_saves_and_prints_how_to_resume(tmp_path, number, untripped):
    out = tmp_path / "my run"
    ending = in_process(processes.command, train_words(out, env=TRIPWIRE), number)
    assert ending.status == EXIT_STATUS[number]
    assert f"reverie resume '{out}'" in ending.output
    assert "Traceback" not in ending.output
    assert checkpoint_steps(out) == [73]
    assert (summary(out)["status"], summary(out)["stopped_by"]) == ("interrupted", number.name)

    assert main(["resume", str(out)]) == 0
    assert_same_run(untripped, out)


@pytest.mark.long
def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    ending = in_process(processes.command_under_nohup, train_words(tmp_path, env=TRIPWIRE), signal.SIGHUP)
    assert ending.status == 0, ending.output
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize("number", [signal.SIGTERM, long(signal.SIGHUP)])
def test_a_signal_closes_the_env_of_an_evaluation(tmp_path, number):
    train(tmp_path, env=TRIPWIRE, live=True, steps=8)
    ending = in_process(processes.command, ["eval", str(tmp_path)], number)
    assert ending.status == EXIT_STATUS[number]
    assert ending.output.count("env closed") == 1


def test_sigusr1_saves_and_changes_nothing(tmp_path, untripped):
    ending = in_process(processes.command, train_words(tmp_path / "a", env=TRIPWIRE), signal.SIGUSR1)
    assert ending.status == 0, ending.output
    assert checkpoint_steps(tmp_path / "a") == [73, 120]
    assert_same_run(tmp_path / "a", untripped)


def test_a_requeued_job_goes_on_with_the_same_command(tmp_path, capsys, untripped):
    words = [*train_words(tmp_path / "a", env=TRIPWIRE, checkpoint_every=50), "--resume-if-exists"]
    assert in_process(processes.command, words, signal.SIGKILL).status == -9
    assert main(words) == 0
    assert summary(tmp_path / "a")["resumed_from"] == 50
    assert_same_run(tmp_path / "a", untripped)

    before = helpers.contents(tmp_path / "a")
    assert main(words) == 0
    assert "already finished" in capsys.readouterr().out
    assert main([*words, "--gamma", "0.5"]) == 2
    assert "gamma was" in capsys.readouterr().err
    assert helpers.contents(tmp_path / "a") == before


@pytest.mark.long
def test_a_kill_before_the_first_checkpoint_starts_again(tmp_path, untripped):
    in_process(processes.command, train_words(tmp_path / "a", env=TRIPWIRE), signal.SIGKILL)
    with pytest.warns(rv.ReverieWarning, match="starts again from step 0"):
        rv.resume(tmp_path / "a")
    assert_same_run(tmp_path / "a", untripped)


@pytest.mark.long
def test_a_signal_during_an_evaluation_leaves_no_trace(tmp_path):
    interrupting = Walk(fault=lambda: signal.raise_signal(signal.SIGINT), fault_at=3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", env=Walk, eval_env=interrupting, eval_every=50)
    rv.resume(tmp_path / "cut", eval_env=Walk())
    train(tmp_path / "whole", env=Walk, eval_env=Walk(), eval_every=50)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_the_lock_keeps_a_second_writer_out_and_dies_with_its_process(tmp_path):
    ours, theirs = processes.CONTEXT.Pipe()
    with processes.started(processes.train_and_hold, tmp_path, theirs):
        assert ours.poll(processes.PATIENCE)
        before = helpers.contents(tmp_path)
        with pytest.raises(rv.ReverieError, match="Another process"):
            rv.resume(tmp_path)
        with pytest.raises(rv.ReverieError, match="Another process"):
            train(tmp_path, resume_if_exists=True)
        assert helpers.contents(tmp_path) == before
    with pytest.warns(rv.ReverieWarning, match="no checkpoint yet"):
        assert rv.resume(tmp_path).summary["status"] == "finished"


@pytest.fixture
def half_done(tmp_path):
    train(tmp_path / "cut", callbacks=[helpers.stop_at(60)])
    return tmp_path / "cut"


def test_a_full_disk_leaves_the_previous_checkpoint_whole(half_done, unbroken):
    (checkpoint,) = helpers.checkpoints(half_done)
    saved = checkpoint.read_bytes()
    ending = in_process(processes.command_with_file_limit, ["resume", str(half_done)], len(saved) // 2)
    assert ending.status == 2
    assert "Could not write" in ending.output
    assert "Traceback" not in ending.output
    assert helpers.contents(half_done / "checkpoints") == {checkpoint: saved}
    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    rv.resume(half_done)
    assert_same_run(unbroken, half_done)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(half_done, unbroken):
    (checkpoint,) = helpers.checkpoints(half_done)
    ending = in_process(processes.resume_and_die_in_a_save, half_done, checkpoint.stat().st_size // 2)
    assert ending.status == -signal.SIGXFSZ
    assert len(list(checkpoint.parent.iterdir())) > 1
    assert helpers.checkpoints(half_done) == [checkpoint]
    rv.resume(half_done)
    assert_same_run(unbroken, half_done)
    assert sorted(checkpoint.parent.iterdir()) == helpers.checkpoints(half_done)


@pytest.mark.parametrize("options", [{"threads": 8}, {"hidden": [400, 400]}])
@pytest.mark.matrix(every=2)
def test_threads_follow_the_cpu_affinity(tmp_path, options):
    assert in_process(processes.train_on_one_core, tmp_path, steps=10, **options).status == 0
    assert helpers.settings(tmp_path)["threads"] == 1


@pytest.mark.long
def test_a_reader_that_leaves_does_not_cost_the_run(tmp_path):
    ending = in_process(processes.command_into_closed_pipe, train_words(tmp_path))
    assert ending.output == ""
    assert summary(tmp_path)["status"] == "finished"
