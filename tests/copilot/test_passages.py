import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from reverie.copilot.manual import read_manual, read_questions
from reverie.copilot.passages import GAP, LONGEST_PASSAGE, excerpt, find_passages
from reverie.copilot.search import MISSING_FEATURES, Index

# Each file here is one set of questions, and must reach the target by itself.
SETS = sorted((Path(__file__).parent / "questions").glob("*.toml"))
TARGET = 0.85
NO_ANSWER_TARGET = 0.65
PAGE = """\
# Garden

See [the shed](shed.md#tools).

## Watering `cans`

```sh
# Not a heading
pour [a](b)
```

- Roses
  - Daily
- Ferns

### Sizes

| Can | Litres |
|---|---|
{rows}

## Sizes

Of beds.
"""


def cases_of(path):
    return tomllib.loads(path.read_text(encoding="utf-8"))["questions"]


def garden(folder, rows="| Tin | 5 |"):
    (folder / "garden.md").write_text(PAGE.format(rows=rows), encoding="utf-8", newline="\r\n")
    return read_manual(folder)


@pytest.mark.parametrize("path", SETS, ids=lambda path: path.stem)
def test_the_right_section_is_among_the_first_three(path):
    cases = cases_of(path)
    missed = {}
    for case in cases:
        found = [passage.section for passage in find_passages(case["ask"], 3)]
        if not set(found) & set(case["sections"]):
            missed[case["ask"]] = found
    accuracy = (len(cases) - len(missed)) / len(cases)
    print(f"{path.stem}: {accuracy:.0%} of {len(cases)}")
    assert len(cases) >= 20
    assert accuracy >= TARGET, missed


def test_no_question_of_the_evaluation_is_in_the_index():
    indexed = {question.lower() for questions in read_questions().values() for question in questions}
    evaluated = {case["ask"].lower() for path in SETS for case in cases_of(path)}
    assert evaluated
    assert not evaluated & indexed


def test_questions_name_only_sections_that_exist():
    """After a heading is renamed, rename it in copilot/questions.toml and in the sets too."""
    named = {section for path in SETS for case in cases_of(path) for section in case["sections"]}
    assert (named | set(read_questions())) - {section.address for section in read_manual()} == set()


@pytest.mark.parametrize(
    ("question", "section"),
    [
        ("what does --gae-lambda do in a2c?", "options.md#a2c"),
        ("the default tau of td3", "options.md#td3"),
        ("sac batch_size", "options.md#sac"),
        ("rv.load_model", "api.md#load_model"),
        ("what is the update-to-data ratio?", "glossary.md#hyperparameters-by-their-usual-names"),
        ("what does cont mean?", "glossary.md#stepping-an-env"),
        ("PETTINGZOO", "slow-envs.md#pettingzoo"),
    ],
)
def test_a_name_finds_its_reference(asked, question, section):
    assert section in [passage["section"] for passage in asked(question)["passages"]]


@pytest.mark.parametrize(
    ("question", "row"),
    [
        ("what does --gae-lambda do?", "| `gae_lambda` |"),
        ("--max-grad-norm means what?", "| `max_grad_norm` |"),
    ],
)
def test_an_option_of_many_agents_is_shown_once(asked, question, row):
    passages = [each for each in asked(question)["passages"] if each["section"].startswith("options.md")]
    assert sum(row in passage["text"] for passage in passages) == 1


@pytest.mark.parametrize(
    "question",
    [
        "who won the world cup?",
        "how do I bake sourdough bread?",
        "what is it?",
        "write me a poem about the sea",
        "can I use Comet or Neptune?",
        "qwerty asdf",
        "你好",
        "\udcff",
    ],
)
def test_a_question_that_is_not_covered_says_so(asked, printed, question):
    assert asked(question)["passages"] == []
    assert printed(question).startswith("The manual does not seem to cover this.")


@pytest.mark.parametrize(
    ("question", "row"),
    [
        ("how do I use a Transformer policy?", "a memory of your own"),
        ("how do I train with CQL?", "Behaviour cloning"),
        ("how do I train on a TPU?", "One GPU"),
        ("Is MCTS possible for chess, shogi, xiangqi, draughts?", "Sampling planners"),
    ],
)
def test_a_missing_feature_gets_its_row_of_the_limits_first(asked, question, row):
    first, *others = asked(question)["passages"]
    assert first["section"] == MISSING_FEATURES
    assert first["section"] not in [passage["section"] for passage in others]
    header, _, only_row = first["text"].splitlines()
    assert "Not built in" in header
    assert row in only_row


def test_a_name_that_the_manual_lacks_is_pointed_out(asked, printed):
    assert asked("how do I use a Gazebo gym?")["unknown_words"] == ["gazebo"]
    assert printed("how do I use a Gazebo gym?").startswith("The manual never mentions 'gazebo', so")


@pytest.mark.parametrize(
    "question",
    [
        "gamma",
        "what is a slot?",
        "Polyak averaging",
        "my Macbook",
        "My Kuka arm is costly to run. Which agent?",
    ],
)
def test_a_question_that_is_covered_gets_no_warning(printed, question):
    assert printed(question).startswith("[1] ")


def test_it_mostly_says_so_when_there_is_no_answer(asked):
    questions = cases_of(Path(__file__).with_name("no_answer.toml"))
    missed = []
    for question in questions:
        answer = asked(question)
        first = [passage["section"] for passage in answer["passages"][:1]]
        if first not in ([], [MISSING_FEATURES]) and not answer["unknown_words"]:
            missed.append(question)
    print(f"no answer: {len(questions) - len(missed)} of {len(questions)}")
    assert len(questions) >= 20
    assert len(missed) <= (1 - NO_ANSWER_TARGET) * len(questions), missed


def test_a_page_is_split_at_its_headings(tmp_path):
    sections = garden(tmp_path)
    assert [(each.address, each.title) for each in sections] == [
        ("garden.md#garden", "Garden"),
        ("garden.md#watering-cans", "Garden > Watering cans"),
        ("garden.md#sizes", "Garden > Watering cans > Sizes"),
        ("garden.md#sizes-1", "Garden > Sizes"),
    ]
    assert [block.text for block in sections[0].blocks] == ["See the shed."]
    code = "```sh\n# Not a heading\npour [a](b)\n```"
    assert [block.text for block in sections[1].blocks] == [code, "- Roses\n  - Daily", "- Ferns"]


def test_a_long_table_is_cut_to_its_header_and_the_best_rows(tmp_path):
    rows = [f"| Tin {number} | {number} |" for number in range(300)]
    rows[250] = "| Copper kettle | 7 |"
    best, *_ = Index(garden(tmp_path, "\n".join(rows)), {}).search("sizes of a copper kettle")
    text = excerpt(best)
    assert len(text) <= LONGEST_PASSAGE
    assert text.count("| Can | Litres |\n|---|---|\n| ") == 1
    assert "| Copper kettle | 7 |" in text
    assert GAP in text


def test_text_and_json_hold_the_same_passages(asked, printed):
    passages = asked("how", "do", "I", "film", "it", "--passages", 2)["passages"]
    text = printed("how do I film it", "--passages", 2)
    assert len(passages) == 2
    for number, passage in enumerate(passages, 1):
        assert f"[{number}] {passage['title']} ({passage['section']})" in text
        assert all(line in text for line in passage["text"].splitlines())


def test_without_a_model_it_needs_neither_pytorch_nor_a_socket(tmp_path):
    script = """
import sys
from reverie.cli.main import main

events = []
sys.addaudithook(lambda event, _: events.append(event))
assert main(["ask", "how do I carry on after a crash?"]) == 0
assert not {"torch", "gymnasium", "httpx2", "huggingface_hub"} & set(sys.modules)
assert not [event for event in events if event.startswith("socket.")]
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "runs.md#resuming" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Ask something"),
        ([" "], "Ask something"),
        (["a" * 1001], "at most 1,000 characters"),
        (["why", "--run", "nowhere"], "no run folder"),
        (["why", "--model", "small"], "needs an address"),
        (["why", "--endpoint", "http://127.0.0.1/v1"], "needs the name of a model"),
        (["why", "--endpoint", "127.0.0.1:80", "--model", "small"], "http or https"),
        (["why", "--endpoint", "http://127.0.0.1:99999", "--model", "small"], "http or https"),
        (["why", "--endpoint", "http://127.0.0.1:port/v1", "--model", "small"], "http or https"),
        (["why", "--timeout", "0"], "above 0"),
        (["what", "is", "--gamma"], "in quotes"),
    ],
)
def test_a_mistake_gets_one_message(printed, words, message):
    text = printed(*words, status=2)
    assert text.startswith("error: ")
    assert message in text
    assert text.count("\n") == 1
