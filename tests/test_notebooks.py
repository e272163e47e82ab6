"""Notebooks run in a real kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

TOUR = Path(__file__).parents[1] / "examples" / "tour.ipynb"


def executed(notebook, folder, **options):
    """The outputs of each code cell."""
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def pages(outputs):
    return [each.data["text/html"] for each in outputs if "text/html" in each.get("data", {})]


def test_the_tour_shows_a_bar_a_curve_a_video_and_a_table(tmp_path):
    training, evaluation, comparison, export = executed(nbformat.read(TOUR, 4), tmp_path)
    bar, run = pages(training)
    assert '<progress value="1.000">' in bar
    assert "data:image/png;base64," in run
    assert "data:image/gif;base64," in pages(evaluation)[0]
    assert "<td>pd_controller</td>" in pages(comparison)[0]
    assert "multiply_adds" in export[0].data["text/plain"]


@pytest.mark.long
def test_an_interrupt_saves_and_the_kernel_goes_on(tmp_path):
    interrupted = """
import os, signal
import reverie as rv

def press_stop(event):
    if event.status.steps >= 2000:
        os.kill(os.getpid(), signal.SIGINT)

rv.train("ppo", "CartPole-v1", steps=10**8, callbacks=[press_stop], out="<b>run")
"""
    cells = map(new_code_cell, [interrupted, 'rv.resume("<b>run", steps=20_000)'])
    first, second = executed(new_notebook(cells=list(cells)), tmp_path, allow_errors=True)
    assert first[-1].ename == "KeyboardInterrupt"
    assert "Resuming from step 2," in second[0].text
    assert "<td>finished</td>" in pages(second)[-1]
    assert "&lt;b&gt;run" in pages(second)[-1]
