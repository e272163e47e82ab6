"""An exported header compiles cleanly, and gives the actions of `predict`."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import reverie as rv
from reverie.cli.main import main
from reverie.core import masks
from reverie.core.action_history import without_history
from reverie.testing.checks import usable_spaces
from tests.agents.test_parts import IMAGES, OBSERVATION_SPACES
from tests.deploy.test_export import (
    EVERY_ACTION,
    EXPORTABLE,
    VECTOR,
    flat,
    policy_of,
    random_masks,
    samples,
)
from tests.quick import long, long_except, train

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion", "-Werror"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-ffreestanding"]
VECTORS = Dict({str(index): space for index, space in enumerate(OBSERVATION_SPACES)})
TAKEN = [name for name in EXPORTABLE if name not in ("iqn", "rainbow", "der")]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def source_that_calls(header):
    """A file with one function, `act`, which has the header's own arguments."""
    name, parameters = re.search(r"void (\w+_act)\((.*)\)", header.read_text()).groups()
    arguments = ", ".join(re.findall(r"\*(\w+)", parameters))
    source = header.with_name("main.c")
    source.write_text(f'#include "{header.name}"\nvoid act({parameters}) {{ {name}({arguments}); }}\n')
    return source


def compiled(header):
    library = header.with_name("policy.so")
    run("gcc", "-std=c99", "-O2", *STRICT, "-shared", "-fPIC", source_that_calls(header), "-o", library)
    return ctypes.CDLL(str(library)).act


def numbers(space, member):
    return np.concatenate([np.ravel(leaf) for leaf in flat(space, member).values()]).astype(np.float32)


def assert_acts_alike(policy, folder, with_mask=False, name="policy.h"):
    exported = rv.export(policy, folder / name, with_mask=with_mask)
    act, spec, player = compiled(exported.path), policy.spec, policy.player()
    state = np.zeros(exported.state_size or 0, np.float32)
    space = without_history(spec).observation_space
    for turn, obs in enumerate(samples(space, 30)):
        mask = random_masks(spec.action_space, turn + 1)[0] if with_mask else None
        expected = numbers(spec.action_space, player.predict(obs, action_mask=mask))
        action = np.full_like(expected, np.nan)
        further = [state] * bool(len(state)) + ([mask.astype(np.uint8)] if with_mask else [])
        arrays = [numbers(space, obs), action, *further]
        act(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))
        np.testing.assert_allclose(action, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("agent", long_except(["sac", "dqn"], TAKEN))
def test_every_agent(agent, tmp_path):
    for number, actions in enumerate(usable_spaces(agent)):
        policy = policy_of(agent, actions=actions)
        assert_acts_alike(policy, tmp_path / str(number), with_mask=isinstance(actions, Discrete))


@pytest.mark.parametrize(
    ("agent", "observations", "actions", "options"),
    [
        ("ppo", VECTORS, EVERY_ACTION, {}),
        ("ppo", VECTOR, EVERY_ACTION, {"memory": "lstm"}),
        ("sac", VECTOR, Box(-2, 5, (2,)), {"memory": "gru"}),
        ("dqn", Dict(board=VECTOR, action_mask=MultiBinary(12)), Discrete(12), {"dueling": True}),
        long("dqn", VECTOR, Discrete(5), {"memory": "gru", "noisy": True}),
        long("ppo", VECTOR, MultiDiscrete([2, 3]), {"encoder": "mlp", "activation": "silu"}),
        long("ppo", Dict(seen=VECTOR, true=VECTOR), Box(-1, 1, (1,)), {"critic_only": ["true"]}),
    ],
)
def test_spaces_masks_and_memory(agent, observations, actions, options, tmp_path):
    with_mask = bool(masks.choice_counts(actions)) and "dueling" not in options
    assert_acts_alike(policy_of(agent, observations, actions, **options), tmp_path, with_mask)


@pytest.mark.parametrize(("agent", "env"), [("sac", "Pendulum-v1"), long("ppo", "CartPole-v1")])
def test_past_actions_are_kept_in_the_state(agent, env, tmp_path):
    policy = train(tmp_path / "run", agent, env, action_history=3).policy
    assert_acts_alike(policy, tmp_path)


def test_it_is_cpp_too_and_needs_no_library(tmp_path):
    rv.export(policy_of("ppo", VECTORS, EVERY_ACTION, memory="lstm"), tmp_path / "a.h", with_mask=True)
    source = source_that_calls(tmp_path / "a.h")
    run("g++", "-x", "c++", "-std=c++11", *STRICT, "-c", source, "-o", tmp_path / "cpp.o")
    run("gcc", "-std=c99", *STRICT, "-fno-stack-protector", "-c", source, "-o", tmp_path / "c.o")
    assert run("nm", "--undefined-only", tmp_path / "c.o") == ""


@pytest.mark.long
def test_it_fits_a_cortex_m4_as_its_footprint_says(tmp_path):
    if shutil.which("arm-none-eabi-gcc") is None:
        pytest.skip("needs: apt-get install gcc-arm-none-eabi")
    policy = policy_of("ppo", VECTORS, EVERY_ACTION, memory="lstm")
    needs = rv.export(policy, tmp_path / "policy.h", with_mask=True).footprint
    source, built = source_that_calls(tmp_path / "policy.h"), tmp_path / "main.o"
    run(
        "arm-none-eabi-gcc",
        "-std=c99",
        "-Os",
        *CORTEX_M4,
        *STRICT,
        "-fstack-usage",
        "-c",
        source,
        "-o",
        built,
    )
    flash, data, zeroed = map(int, run("arm-none-eabi-size", built).splitlines()[1].split()[:3])
    assert needs.flash_bytes <= flash <= needs.flash_bytes + 4000
    assert (data, zeroed) == (0, 0)
    stack = max(int(line.split("\t")[1]) for line in built.with_suffix(".su").read_text().splitlines())
    assert stack <= needs.ram_bytes + 200
    assert run("arm-none-eabi-nm", "--undefined-only", built) == ""


def test_the_command_prints_what_a_call_needs(tmp_path, capsys):
    run = train(tmp_path / "run", "ppo", "CartPole-v1", hidden=[16], steps=8)
    assert main(["export", str(run.path), "--out", str(tmp_path / "cart.h")]) == 0
    # A mean and a scale for 4 inputs, and two layers with their biases.
    flash, multiply_adds = 4 * (2 * 4 + 5 * 16 + 17 * 2), 4 * 16 + 16 * 2
    printed = capsys.readouterr().out
    assert f"{flash} bytes of flash" in printed
    assert f"{2 * 16 * 4} bytes of RAM and {multiply_adds} multiply-adds" in printed
    assert "void cart_act(const float *obs, float *action)" in (tmp_path / "cart.h").read_text()


@pytest.mark.parametrize("name", ["3 ä-rm.h", long("int.h"), long("--.h")])
def test_names_stay_harmless_text(name, tmp_path):
    keys = ["*/ #error x /*", "a\n#error y", "ends in \\", "??/", "ü"]
    assert_acts_alike(policy_of("sac", Dict(dict.fromkeys(keys, VECTOR))), tmp_path, name=name)


def test_a_broken_sensor_gives_an_action_within_the_bounds(tmp_path):
    act = compiled(rv.export(policy_of("ppo", actions=Box(2, 3, (1,))), tmp_path / "policy.h").path)
    for reading in (np.nan, np.inf, -np.inf, 3e38):
        obs, action = np.full(3, reading, np.float32), np.zeros(1, np.float32)
        act(obs.ctypes.data_as(ctypes.c_void_p), action.ctypes.data_as(ctypes.c_void_p))
        assert 2 <= action[0] <= 3


def test_only_our_own_header_is_overwritten_and_images_are_refused(tmp_path):
    for _ in range(2):
        rv.export(policy_of("dqn"), tmp_path / "policy.h")
    (tmp_path / "pins.h").write_text("#define LED 13\n")
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.export(policy_of("dqn"), tmp_path / "pins.h")
    with pytest.raises(rv.ReverieError, match=r"A C header .* it looks at images"):
        rv.export(policy_of("ppo", IMAGES[0]), tmp_path / "policy.h")
