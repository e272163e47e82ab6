import pytest
import torch

from reverie.core.devices import check_fits, resolve_device, using_threads
from reverie.core.errors import ReverieError


def test_device_names_ignore_case():
    assert resolve_device("CPU") == torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda:99", "not available"), ("npu:99", "not available"), ("cdua", "Did you mean 'cuda'")],
)
def test_an_absent_device_is_refused(name, message):
    with pytest.raises(ReverieError, match=message):
        resolve_device(name)


def test_the_thread_count_is_restored_after_a_failure():
    before = torch.get_num_threads()
    with pytest.raises(KeyError), using_threads(before + 1):
        assert torch.get_num_threads() == before + 1
        raise KeyError
    assert torch.get_num_threads() == before


def test_what_cannot_fit_is_refused_with_its_size_and_fix():
    with pytest.raises(ReverieError, match=r"A table needs 1,000,000\.0 GB .* Shrink it"):
        check_fits(10**15, torch.device("cpu"), "A table", "Shrink it.")
