"""The model's path, with a real instruction model. The first run downloads it."""

import pytest

from reverie.copilot import passages
from reverie.copilot.manual import read_manual
from reverie.copilot.search import Index
from tests.copilot.servers import completion, serving

pytestmark = pytest.mark.long
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So small a model copes only with a plain page, and this one does not change with the manual.
PAGE = """\
# Saving

A run saves a checkpoint every 437 seconds.

# Resuming

The command that resumes a run is `reverie resume runs/a`.

# Scoring

The command that scores a run is `reverie eval runs/a --episods 5`.
"""


@pytest.fixture(scope="module")
def generate():
    """Of the module, so that it is fetched before a test shuts out all but loopback."""
    import transformers

    return transformers.pipeline("text-generation", MODEL, dtype="float32", device="cpu")


@pytest.fixture
def model(generate):
    def respond(request):
        assert request.path == "/v1/chat/completions"
        (result,) = generate(
            request.body["messages"],
            max_new_tokens=request.body["max_tokens"],
            do_sample=request.body["temperature"] > 0,
        )
        request.written = result["generated_text"][-1]["content"]
        request.send(completion(request.written))

    with serving(respond) as served:
        yield served


@pytest.fixture
def plain_manual(tmp_path, monkeypatch):
    (tmp_path / "plain.md").write_text(PAGE, encoding="utf-8")
    monkeypatch.setattr(passages, "_index", lambda: Index(read_manual(tmp_path), {}))


def answer_of(asked, model, question):
    return asked(question, *model.words, "--passages", 1, "--max-tokens", 32, "--timeout", 600)


def test_it_answers_from_the_manual(asked, model):
    result = answer_of(asked, model, "How do I resume a run?")
    (request,) = model.requests
    assert result["passages"][0]["text"] in request.body["messages"][-1]["content"]
    assert result["fallback"] is None
    assert result["answer"].split()[0] == request.written.split()[0]


def test_it_gives_a_fact_that_only_the_passage_holds(asked, model, plain_manual):
    assert "437" in answer_of(asked, model, "A run saves a checkpoint every how many seconds?")["answer"]


def test_a_good_command_that_it_writes_is_shown(asked, model, plain_manual):
    result = answer_of(asked, model, "What is the command that resumes a run?")
    assert result["commands"][0] == "reverie resume runs/a"
    assert "reverie resume runs/a" in result["answer"]


def test_a_bad_command_that_it_writes_is_withheld(asked, model, plain_manual):
    result = answer_of(asked, model, "What is the command that scores a run?")
    assert "reverie eval runs/a --episods" in model.requests[0].written
    assert "reverie eval runs/a --episods" not in result["answer"]
    assert "Did you mean 'episodes'" in result["answer"]
