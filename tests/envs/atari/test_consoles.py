"""The bare consoles, with `ALEInterface` as the oracle."""

import copy
import multiprocessing
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import reverie as rv
from benchmarks.oracle import ale_console, compare
from reverie.envs.atari import Consoles
from reverie.envs.atari.emulator.game import games
from reverie.envs.atari.emulator.palette import GREY, RGB
from tests.envs.marks import emulates

GAMES = list(games())


def play(consoles, frames, seed=0):
    """Random actions, and the RAM after each frame."""
    generator = np.random.default_rng(seed)
    history = []
    for _ in range(frames):
        consoles.act(generator.integers(len(consoles.minimal_actions), size=len(consoles)))
        history.append(consoles.ram)
    return torch.stack(history)


def test_there_are_57_games():
    assert len(GAMES) == 57


@emulates
@pytest.mark.parametrize("game", GAMES)
def test_every_frame_equals_ale_pys(game):
    result = compare(game, frames=400, seed=0, reset_every=300)
    assert result.difference is None
    assert result.resets >= 1
    assert Consoles(game, 1).minimal_actions.tolist() == [
        a.value for a in ale_console(game).getMinimalActionSet()
    ]


@emulates
@pytest.mark.parametrize("game", GAMES)
def test_the_rules_equal_ale_pys_on_scores_that_short_play_never_reaches(game):
    """Both get the same random values in the bytes that the rules read."""
    ours = Consoles(game, 1)
    theirs = ale_console(game)
    names = re.findall(r"ram\[(\w+)\]", " ".join(games()[game].rules.values()))
    addresses = sorted({int(name, 16) - 0x80 for name in names})
    telling = re.findall(r"0x\w\w(?!\])|\b\d\d?\b", " ".join(games()[game].rules.values()))
    values = [0, 1, 2, 3, 8, 0x10, 0x21, 0x55, *(int(value, 0) for value in telling)]
    if game == "time_pilot":
        # This byte picks a jump, and most values send the game into undocumented opcodes.
        addresses.remove(0)
    generator = np.random.default_rng(0)
    paid = 0
    for _ in range(60):
        state = ours.save()
        for address in generator.choice(addresses, 3):
            value = int(generator.choice(values))
            state["consoles"]["ram"][0, address] = value
            theirs.setRAM(int(address), value)
        ours.restore(state)
        reward = theirs.act(0)
        assert ours.act([0]).item() == reward
        assert (ours.lives.item(), ours.game_over.item()) == (theirs.lives(), theirs.game_over())
        paid += reward != 0
        if theirs.game_over():
            ours.reset()
            theirs.reset_game()
    assert paid


def test_the_palette_is_ale_pys():
    for game in ("seaquest", "enduro", "freeway"):
        theirs = ale_console(game)
        assert np.array_equal(RGB[theirs.getScreen()], theirs.getScreenRGB())
        assert np.array_equal(GREY[theirs.getScreen()], theirs.getScreenGrayscale())


@emulates
def test_a_finished_game_stands_still_and_only_the_masked_consoles_reset():
    ours = Consoles("breakout", 2)
    theirs = ale_console("breakout")
    while not theirs.game_over():
        theirs.act(1)
        ours.act([1, 0])
    assert ours.game_over.tolist() == [True, False]
    assert ours.lives.tolist() == [0, 5]
    assert ours.act([1, 0]).tolist() == [0, 0]
    assert np.array_equal(ours.ram[0], theirs.getRAM())
    other = ours.ram[1], ours.screen[1]
    ours.reset(ours.game_over)
    theirs.reset_game()
    assert np.array_equal(ours.ram[0], theirs.getRAM())
    assert torch.equal(ours.ram[1], other[0])
    assert torch.equal(ours.screen[1], other[1])


@emulates
def test_a_console_plays_the_same_alone_in_a_batch_and_on_any_threads():
    actions = np.random.default_rng(0).integers(18, size=(120, 7))
    batches = [Consoles("boxing", 7, threads=threads) for threads in (1, 3)]
    alone = Consoles("boxing", 1)
    for action in actions:
        for batch in batches:
            batch.act(action)
        alone.act(action[5:6])
    assert len(batches[0].ram.unique(dim=0)) == 7
    assert torch.equal(batches[0].ram, batches[1].ram)
    assert torch.equal(batches[0].screen, batches[1].screen)
    assert torch.equal(batches[0].screen[5:6], alone.screen)


@emulates
def test_a_saved_state_comes_back_through_a_file(tmp_path):
    consoles = Consoles("hero", 3)
    play(consoles, 30)
    torch.save(consoles.save(), tmp_path / "state.pt")
    screen = consoles.screen
    expected = play(consoles, 50, seed=1)
    fresh = Consoles("hero", 3)
    fresh.restore(torch.load(tmp_path / "state.pt"))
    assert torch.equal(fresh.screen, screen)
    assert torch.equal(play(fresh, 50, seed=1), expected)


@emulates
def test_a_restore_with_a_mask_leaves_the_others():
    consoles = Consoles("boxing", 2)
    state, early = consoles.save(), consoles.ram
    late = play(consoles, 20)[-1]
    consoles.restore(state, [False, True])
    assert torch.equal(consoles.ram, torch.stack([late[0], early[1]]))


@emulates
def test_clones_go_their_own_way():
    consoles = Consoles("boxing", 2)
    before = play(consoles, 40)[-1]
    branches = consoles.clone([1, 1, 0])
    assert torch.equal(branches.ram, before[[1, 1, 0]])
    assert len(play(branches, 20)[-1].unique(dim=0)) == 3
    assert torch.equal(consoles.ram, before)
    assert torch.equal(play(consoles.clone(), 20), play(consoles, 20))


@emulates
def test_copies_and_pickles_play_on():
    consoles = Consoles("boxing", 2)
    play(consoles, 10)
    twins = [copy.deepcopy(consoles), pickle.loads(pickle.dumps(consoles))]
    expected = play(consoles, 10)
    assert all(torch.equal(play(twin, 10), expected) for twin in twins)


@emulates
def test_a_forked_process_plays_on():
    consoles = Consoles("boxing", 2, threads=2)
    play(consoles, 3)
    child = multiprocessing.get_context("fork").Process(target=consoles.act, args=([0, 0],), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@emulates
@pytest.mark.parametrize("name", ["ms_pacman", "MsPacman", "ms-pacman", "atari/ms_pacman", "ALE/MsPacman-v5"])
def test_a_game_has_its_usual_spellings(name):
    assert Consoles(name, 1).game == "ms_pacman"


@emulates
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: Consoles("pnog", 1), "pong"),
        (lambda _: Consoles("adventure", 1), "backend='ale'"),
        (lambda _: Consoles("pong", 0), "1 to 1,048,576"),
        (lambda _: Consoles("pong", 10**9), "1 to 1,048,576"),
        (lambda _: Consoles("pong", 1.5), "whole number"),
        (lambda _: Consoles("pong", 1, threads=0), "at least 1"),
        (lambda pong: pong.act(None), "a flat list"),
        (lambda pong: pong.restore(pong.save() | {"consoles": {"ram": pong.ram + 1}}), "lacks a tensor"),
        (lambda pong: pong.act([0]), r"shape \[2\]"),
        (lambda pong: pong.act([0, 6]), "0 to 5, and one is 6"),
        (lambda pong: pong.act([-1, 0]), "one is -1"),
        (lambda pong: pong.act([0.5, 0]), "whole numbers"),
        (lambda pong: pong.reset([0, 1]), "booleans"),
        (lambda pong: pong.clone([2]), "0 to 1"),
        (lambda pong: pong.restore(Consoles("boxing", 2).save()), "of boxing"),
        (lambda pong: pong.restore(pong.clone([0]).save()), "of 1 consoles"),
        (lambda pong: pong.restore(None), "Consoles.save"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, words):
    pong = Consoles("pong", 2)
    before = pong.ram
    with pytest.raises(rv.ReverieError, match=words):
        call(pong)
    assert torch.equal(pong.ram, before)


@emulates
def test_a_second_process_loads_the_compiled_code_in_silence():
    Consoles("pong", 1)
    program = (
        "from reverie.envs.atari import Consoles\n"
        "from reverie.envs.atari.emulator import jobs, on_threads\n"
        "Consoles('pong', 1)\n"
        "print(sum(on_threads.KERNELS[jobs.play].stats.cache_hits.values()))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("1\n", "")


@emulates
def test_a_first_compile_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = "from reverie.envs.atari import Consoles; Consoles('pong', 1)"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        notice = process.stderr.readline()
        process.kill()
    assert notice.startswith("Compiling the Atari emulator")
