"""The helper that captures functions: with taped graphs on the CPU, and with real ones on a card."""

import copy
import itertools

import pytest
import torch
import typing_extensions

from reverie.compile.control import repeat
from reverie.core.errors import ReverieWarning
from reverie.core.graphs import Graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphs(request, taped_graphs):
    return Graphs(torch.device(request.param), capture=True)


def test_replays_skip_the_python_and_their_results_may_be_kept(graphs):
    ran = []
    total = torch.zeros(2, device=graphs.device)

    def add(values):
        ran.append(1)
        return total.add_(values["x"]) * 2

    inputs = [{"x": torch.full([2], float(call), device=graphs.device)} for call in range(1, 11)]
    results = [graphs.call(add, each) for each in inputs]
    assert [each.tolist() for each in results] == [[call * (call + 1)] * 2 for call in range(1, 11)]
    assert len(ran) == 4


def test_each_shape_and_keyword_has_its_own_graph(graphs):
    def scale(x, *, by):
        return x * by

    for call in range(6):
        for size, by in [(1, 2), (1, 3), (2, 2)]:
            x = torch.full([size], call, device=graphs.device)
            assert graphs.call(scale, x, by=by).tolist() == [call * by] * size
    assert [each.is_captured for each in graphs.recordings.values()] == [True] * 3


def test_a_loop_is_python_whose_steps_are_graphs(graphs):
    total = torch.ones(1, device=graphs.device)

    def double():
        total.mul_(2)

    def doublings(count):
        for _ in repeat(count):
            graphs.call(double)

    graphs.loop(doublings, torch.tensor(7))
    assert total.item() == 128
    assert [(key[0], each.is_captured) for key, each in graphs.recordings.items()] == [(double, True)]


def test_replays_draw_the_random_numbers_that_plain_calls_would(graphs):
    own = torch.Generator(graphs.device)
    graphs.generators = [own]

    def draw():
        return torch.rand(3, device=graphs.device) + torch.rand(3, device=graphs.device, generator=own)

    def draws(call):
        torch.manual_seed(1)
        own.manual_seed(2)
        return [call(draw).tolist() for _ in range(8)]

    expected = draws(Graphs().call)
    assert draws(graphs.call) == expected
    assert draws(graphs.call) == expected


def test_a_function_that_reads_the_device_goes_on_uncaptured_and_says_why(graphs):
    def positive(x):
        return x if x.item() > 0 else -x

    with pytest.warns(ReverieWarning, match="positive is not captured .* waits for the GPU") as caught:
        results = [graphs.call(positive, torch.tensor(x, device=graphs.device)).item() for x in range(-6, 3)]
    assert results == [abs(x) for x in range(-6, 3)]
    assert len(caught) == 1


def test_a_capture_that_breaks_leaves_the_other_graphs_and_the_generators_working(graphs):
    calls = []

    def draw():
        return torch.rand(1, device=graphs.device)

    def breaks_late():
        calls.append(draw())
        if len(calls) == 4:
            # On a card this read spoils the capture.
            calls[-1].item()
            raise RuntimeError("no good")
        return calls[-1]

    with pytest.warns(ReverieWarning, match="breaks_late is not captured"):
        draws = [graphs.call(function).item() for function in [draw] * 5 + [breaks_late] * 6 + [draw] * 3]
    assert len(set(draws)) == 14


def test_another_librarys_error_in_a_capture_is_survived_but_the_functions_own_is_not(graphs):
    class DriverError(Exception):
        pass

    def failing_in(calls):
        count = itertools.count(1)

        def launch(x):
            if next(count) in calls:
                raise DriverError("not while capturing")
            return x + 1

        one = torch.ones(1, device=graphs.device)
        return [graphs.call(launch, one).item() for _ in range(6)]

    with pytest.warns(ReverieWarning, match="launch is not captured .* not while capturing"):
        assert failing_in({4}) == [2] * 6
    with pytest.warns(ReverieWarning), pytest.raises(DriverError, match="not while capturing"):
        failing_in({4, 5})


def test_a_copy_has_no_graphs(graphs):
    for _ in range(5):
        graphs.call(torch.neg, torch.ones(1, device=graphs.device))
    assert graphs.recordings
    assert not copy.deepcopy(graphs).recordings


@pytest.mark.gpu
def test_a_graph_keeps_its_workspace_when_another_is_freed():
    graphs = Graphs(torch.device("cuda", torch.cuda.device_count() - 1), capture=True)
    tall = torch.randn(32_768, 64, device=graphs.device)

    class Gram:
        def of(self, x):
            # So deep a product is split, and its parts are summed in cuBLAS's workspace.
            return x.T @ x

    kept, freed = Gram(), Gram()
    for owner in [kept, freed] * 5:
        graphs.call(owner.of, tall)
    graphs.release(freed)
    torch.cuda.empty_cache()
    neighbours = [torch.ones(2**23, device=graphs.device) for _ in range(8)]
    torch.testing.assert_close(graphs.call(kept.of, tall), tall.T @ tall, rtol=1e-3, atol=1e-2)
    assert all(each.eq(1).all() for each in neighbours)


def test_what_typing_extensions_adds_to_python_is_not_taken_for_a_users_code():
    """On Python 3.12, PyTorch 2.11 calls it in every backward pass."""
    graphs = Graphs(torch.device("cpu"), capture=None)
    graphs.call(typing_extensions.is_typeddict, torch.ones(1))
    assert list(graphs.outcomes.values()) == [None]
