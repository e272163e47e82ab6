"""PyTorch's switches for TF32 belong to the process, so they can be checked with no card."""

import pytest
import torch

from reverie.core.devices import allowing_tf32
from tests.quick import long

CUDA = torch.device("cuda")


def switches():
    """The newer and the older kind. Reading an older one raises if the two disagree."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    newer = (matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    return newer, (matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision())


def test_both_kinds_of_switch_follow_and_are_restored():
    off = (("ieee",) * 3, (False, False, "highest"))
    before = switches()
    with allowing_tf32(CUDA, False):
        assert switches() == off
        with allowing_tf32(CUDA, True):
            assert switches() == (("tf32",) * 3, (True, True, "high"))
        assert switches() == off
    assert switches() == before


@pytest.mark.parametrize("allowed", [long(False), True])
def test_a_callback_of_a_run_on_a_card_can_export(allowed):
    layer, rows = torch.nn.Linear(2, 2), torch.ones(3, 2)
    with allowing_tf32(CUDA, allowed):
        program = torch.export.export(layer, (rows,))
    torch.testing.assert_close(program.module()(rows), layer(rows))


@pytest.mark.parametrize("precision", ["high", "medium"])
@pytest.mark.parametrize("allowed", [False, True])
def test_a_users_own_precision_can_be_read_inside_and_comes_back(precision, allowed):
    with allowing_tf32(CUDA, False):
        torch.set_float32_matmul_precision(precision)
        before = switches(), torch.backends.mkldnn.matmul.fp32_precision
        with allowing_tf32(CUDA, allowed):
            assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
        assert (switches(), torch.backends.mkldnn.matmul.fp32_precision) == before
