import json
import logging
import socket
import threading

import pytest

from reverie.copilot import endpoint
from tests.copilot.servers import completion, saying, serving
from tests.experiment import helpers

QUESTION = "how do I carry on after a crash?"
KEY = "sk-0123456789-secret"


def test_the_model_gets_the_passages_and_the_answer_cites_them(asked, printed):
    passages = asked(QUESTION)["passages"]
    with saying("Run `reverie resume runs/a` [1].") as served:
        text = printed(QUESTION, *served.words, "--max-tokens", 77)
    (request,) = served.requests
    assert request.path == "/v1/chat/completions"
    assert (request.body["model"], request.body["max_tokens"]) == ("small", 77)
    assert "Authorization" not in request.headers
    prompt = request.body["messages"][-1]["content"]
    assert prompt.endswith(QUESTION)
    assert text.startswith("Run `reverie resume runs/a` [1].")
    for number, passage in enumerate(passages, 1):
        assert f"[{number}] {passage['title']}\n{passage['text']}" in prompt
        assert f"[{number}] {passage['title']} ({passage['section']})" in text


def test_variables_name_the_model_and_options_override_them(asked, monkeypatch):
    monkeypatch.setenv("REVERIE_MODEL", "theirs")
    assert asked(QUESTION)["answer"] is None
    with saying("Yes.") as served:
        monkeypatch.setenv("REVERIE_ENDPOINT", served.address)
        assert asked(QUESTION)["answer"] == "Yes."
        assert asked(QUESTION, "--model", "mine")["answer"] == "Yes."
        assert asked(QUESTION, "--endpoint", "none")["answer"] is None
    assert [request.body["model"] for request in served.requests] == ["theirs", "mine"]


@pytest.mark.parametrize(("ending", "query"), [("/", ""), ("/chat/completions", ""), ("?v=1", "?v=1")])
def test_an_address_may_end_as_users_paste_it(asked, ending, query):
    with saying("Yes.") as served:
        asked(QUESTION, "--endpoint", served.address + ending, "--model", "small")
    assert served.requests[0].path == f"/v1/chat/completions{query}"


def test_a_question_that_the_manual_does_not_cover_is_not_sent(printed):
    with saying("Paris.") as served:
        assert "does not seem to cover" in printed("what is the capital of France?", *served.words)
    assert served.requests == []


def test_findings_are_printed_and_given_to_the_model(asked, printed, tmp_path):
    helpers.train(tmp_path / "run", env="MountainCar-v0", steps=6000, rollout_steps=512, batch_size=256)
    (finding,) = asked("why does it not learn?", "--run", tmp_path / "run")["findings"]
    assert "never seen a reward" in finding
    assert finding in printed("why does it not learn?", "--run", tmp_path / "run")
    with saying("Explore.") as served:
        assert finding in printed("why does it not learn?", "--run", tmp_path / "run", *served.words)
    assert finding in served.requests[0].body["messages"][-1]["content"]


@pytest.mark.long
def test_a_run_without_findings_is_not_called_healthy(printed, tmp_path):
    helpers.train(tmp_path / "run")
    assert "The doctor has no finding" in printed(QUESTION, "--run", tmp_path / "run")


def trickle(request):
    """Each byte comes well within the timeout, and the whole never does."""
    request.send(b"", **{"Content-Length": 10**5})
    while not threading.Event().wait(0.02):
        request.wfile.write(b" ")


def flood(request):
    request.send(b"", **{"Content-Length": 10**12})
    while True:
        request.wfile.write(b" " * 2**16)


def sending(body, status=200, **headers):
    return lambda request: request.send(body, status, **headers)


FAULTS = {
    "silence": (lambda request: request.rfile.read(1), "took over 1 seconds"),
    "trickle": (trickle, "took over 1 seconds"),
    "rate limit": (sending(b"{}", 429), "rate limit"),
    "no key": (sending(b"{}", 401), "REVERIE_API_KEY"),
    "no model": (sending(b"{}", 404), "no such model"),
    "server error": (sending(b"", 500), "status 500"),
    "empty": (sending(completion(" \n")), "empty"),
    "null": (sending(completion(None)), "empty"),
    "only thoughts": (sending(completion("<think>Well", "length")), "empty when it reached --max-tokens"),
    "no body": (sending(b""), "not a chat completion"),
    "a web page": (sending(b"<html>\xff</html>"), "not a chat completion"),
    "no choices": (sending(b'{"choices": []}'), "not a chat completion"),
    "a list": (sending(b"[1]"), "not a chat completion"),
    "a number": (sending(completion(3)), "not a chat completion"),
    "deep": (sending(b"[" * 10**5), "not a chat completion"),
    "hangs up": (lambda request: None, "broke off"),
    "half a body": (sending(b"{", **{"Content-Length": 99}), "broke off"),
    "endless": (flood, "larger than 1 MiB"),
    "long": (sending(completion("a" * 16_001)), "longer than 16,000"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.matrix(every=4)
def test_a_fault_falls_back_to_the_passages_and_says_so(printed, fault):
    respond, reason = FAULTS[fault]
    with serving(respond) as served:
        text = printed(QUESTION, *served.words, "--timeout", 1 if "took" in reason else 60)
    notice, _, rest = text.partition("\n\n")
    assert notice.startswith("No answer from the model")
    assert reason in notice
    assert rest == printed(QUESTION)


def test_a_refused_connection_falls_back(asked):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = asked(QUESTION, "--endpoint", f"http://{place}/v1", "--model", "small")
    assert result["fallback"] == f"could not connect to {place}"
    assert result["passages"] == asked(QUESTION)["passages"]


def test_an_answer_that_is_cut_short_says_so(printed):
    with saying("<think>Hm.</think>\nFirst", "length") as served:
        assert printed(QUESTION, *served.words).startswith("First\n\nThe answer stops here")


ECHOES = {
    "in an answer": lambda request: request.send(completion(request.headers["Authorization"])),
    "in an error": lambda request: request.send(request.headers["Authorization"].encode(), 401),
    "in place of HTTP": lambda request: request.wfile.write(f"{KEY}\r\n\r\n".encode()),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_the_key_is_sent_and_never_shown_or_stored(printed, monkeypatch, tmp_path, caplog, echo):
    caplog.set_level(logging.INFO)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REVERIE_API_KEY", f"{KEY}\n")
    with serving(ECHOES[echo]) as served:
        text = printed(QUESTION, *served.words) + printed(QUESTION, *served.words, "--json")
    assert served.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in text + caplog.text
    assert list(tmp_path.iterdir()) == []


def test_a_key_in_the_wrong_place_or_form_is_refused_unseen(printed, monkeypatch):
    with saying("Yes.") as served:
        with_password = served.address.replace("//", f"//me:{KEY}@")
        texts = [printed(QUESTION, "--endpoint", with_password, "--model", "small", status=2)]
        texts.append(printed(QUESTION, *served.words, "--api-key", KEY, status=2))
        monkeypatch.setenv("REVERIE_API_KEY", f"{KEY}\nX: é")
        texts.append(printed(QUESTION, *served.words, status=2))
    assert all("REVERIE_API_KEY" in text and KEY not in text for text in texts)
    assert served.requests == []


def test_the_key_never_leaves_the_machine_unencrypted(printed, monkeypatch):
    monkeypatch.setenv("REVERIE_API_KEY", KEY)
    monkeypatch.setattr(endpoint, "_is_loopback", lambda host: False)
    with saying("Yes.") as served:
        assert "unencrypted" in printed(QUESTION, *served.words, status=2)
    assert served.requests == []


def test_no_secret_and_no_home_folder_is_sent(asked, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with saying("Yes.") as served:
        asked(f"{QUESTION} I ran --env-kwargs.api_key sk-FAKE1234 --out {tmp_path}/a", *served.words)
    prompt = served.requests[0].body["messages"][-1]["content"]
    assert prompt.endswith("I ran --env-kwargs.api_key <secret> --out ~/a")


def test_a_redirect_is_not_followed(asked, monkeypatch):
    monkeypatch.setenv("REVERIE_API_KEY", KEY)
    with saying("Yes.") as other, serving(sending(b"", 307, Location=other.address)) as served:
        assert "redirect" in asked(QUESTION, *served.words)["fallback"]
    assert other.requests == []


def test_a_question_for_this_machine_goes_to_no_proxy(asked, monkeypatch):
    with saying("Proxy.") as proxy, saying("Direct.") as served:
        monkeypatch.setenv("HTTP_PROXY", proxy.address.removesuffix("/v1"))
        assert asked(QUESTION, *served.words)["answer"] == "Direct."


def test_the_models_text_stays_text(printed):
    with saying("\x1b]0;title\x07\x9b2J[red]a[/red]\rb\u202e\ud800\r\n\tdéjà") as served:
        text = printed(QUESTION, *served.words)
    assert text.startswith(r"\x1b]0;title\x07\x9b2J[red]a[/red]\rb\u202e\ud800" + "\n    déjà")


def test_a_bad_command_is_withheld_from_text_and_json(asked, printed):
    with saying("Try `reverie train ppo CartPole-v1 --gama 0.9`, then `reverie eval runs/a`.") as served:
        result = asked(QUESTION, *served.words)
        text = printed(QUESTION, *served.words)
    assert result["commands"] == ["reverie eval runs/a"]
    assert "Did you mean 'gamma'" in result["withheld"][0]
    assert result["withheld"][0] in text
    assert "--gama" not in text + str(result)


def refusing(message):
    return sending(json.dumps({"error": {"message": message}}).encode(), 400)


def reasoning_model(request):
    if "max_tokens" in request.body:
        refusing("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")(request)
    elif "temperature" in request.body:
        refusing("Unsupported value: 'temperature' does not support 0 with this model.")(request)
    else:
        request.send(completion("Yes."))


def test_a_reasoning_model_is_asked_in_the_form_that_it_takes(asked):
    with serving(reasoning_model) as served:
        assert asked(QUESTION, *served.words, "--max-tokens", 77)["answer"] == "Yes."
    assert served.requests[-1].body["max_completion_tokens"] == 77


@pytest.mark.parametrize(
    ("message", "shown", "requests"),
    [
        ("max_tokens is too large.", "max_tokens is too large.", 1),
        ("Unsupported: max_tokens, temperature", "Unsupported: max_tokens, temperature", 2),
        (f"Bad \x1b[2J{KEY}", r"Bad \x1b[2J[key]", 1),
    ],
)
def test_a_refused_request_gives_the_servers_reason(asked, monkeypatch, message, shown, requests):
    monkeypatch.setenv("REVERIE_API_KEY", KEY)
    with serving(refusing(message)) as served:
        assert asked(QUESTION, *served.words)["fallback"].endswith(f"status 400: {shown}")
    assert len(served.requests) == requests
