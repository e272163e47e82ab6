"""The model's path, with a real instruction model. The first run downloads it."""

import pytest

from tests.copilot.servers import completion, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def answer_of(asked, model, question, max_tokens):
    return asked(question, *model.words, "--passages", 1, "--max-tokens", max_tokens, "--timeout", 600)


def test_it_answers_with_a_fact_that_only_the_passage_holds(asked, model):
    result = answer_of(asked, model, "How many seconds pass between two checkpoints by default?", 40)
    assert result["fallback"] is None
    assert "180" in result["answer"]
    assert "180" in result["passages"][0]["text"]
    assert result["answer"] == model.requests[0].written.strip()


def test_a_command_that_it_writes_is_checked(asked, model):
    result = answer_of(asked, model, "Which command resumes a run?", 40)
    assert result["passages"][0]["section"] == "runs.md#resuming"
    assert result["commands"][0].startswith("reverie resume runs/a")
    assert result["commands"][0] in result["answer"]
