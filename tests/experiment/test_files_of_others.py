"""A run reads and prunes only the files that it wrote."""

import shutil

import pytest

import reverie as rv
from tests.quick import train


@pytest.mark.parametrize(
    "name",
    [
        "step-000000000032-keep.safetensors",
        "step-000000000032 (copy).safetensors",
        "step-0000000000032.safetensors",
        "step-32.safetensors",
        "step-best.safetensors",
        ".tmp-notes",
    ],
)
@pytest.mark.matrix(every=2)
def test_a_copy_among_the_checkpoints_is_left_alone(name, tmp_path):
    train(tmp_path, steps=32, eval_episodes=0)
    (first,) = (tmp_path / "checkpoints").iterdir()
    copy = shutil.copy(first, first.with_name(name))
    rv.resume(tmp_path, steps=64)
    assert rv.resume(tmp_path, steps=96).summary["resumed_from"] == 64
    kept = {file.name for file in copy.parent.iterdir()}
    assert kept == {name, "step-000000000064.safetensors", "step-000000000096.safetensors"}
