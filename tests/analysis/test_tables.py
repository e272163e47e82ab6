"""A table as people save it gives the clean file's result, or names the line and the cause."""

import pytest

import reverie as rv
from reverie.analysis.scores import read_scores
from reverie.core.tables import Dialect

CLEAN = "agent,env,seed,score\nPPO,Höhle €,0,1234.5\nPPO,Höhle €,1,-0.25\nSAC,Höhle €,0,7\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "upper-case header": CLEAN.replace("agent,env,seed,score", "AGENT, Env ,Seed,Score"),
    "other names": CLEAN.replace("agent,env", "Algorithm,Task"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "grouped by points": EUROPEAN.replace("1234", "1.234"),
    "grouped by spaces": EUROPEAN.replace("1234", "1\N{NO-BREAK SPACE}234"),
    "grouped by commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "a typeset minus": CLEAN.replace("-0.25", "\N{MINUS SIGN}2.5E-1"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "a title": "Score by agent, env and seed;;;\nsep=;\n\n" + EUROPEAN,
    "a title with a quote": '"Results, 27" screen\n' + CLEAN,
    "further columns": "".join(f",{line},note\n" for line in CLEAN.splitlines()),
    "a repeated header": CLEAN.replace("SAC", "agent,env,seed,score\nSAC"),
    "a comma in a further column's name": EUROPEAN.replace("score", "score;Zeit (h, min)"),
    "an accent apart": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}", 1),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "seeds as floats": CLEAN.replace(",1,", ",1.0,"),
}


def read(path, decimal="auto", encoding=None):
    return [
        (each.agent, each.env, each.seed, each.score)
        for each in read_scores([path], [], Dialect(decimal, encoding), [])
    ]


def saved(folder, text, encoding="utf-8"):
    (folder / "scores.csv").write_bytes(text.encode(encoding))
    return folder / "scores.csv"


EXPECTED = [("PPO", "Höhle €", "0", 1234.5), ("PPO", "Höhle €", "1", -0.25), ("SAC", "Höhle €", "0", 7)]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_result(name, tmp_path):
    assert read(saved(tmp_path, VARIANTS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [CLEAN, EUROPEAN])
def test_so_does_an_encoding(text, encoding, tmp_path):
    assert read(saved(tmp_path, text, encoding)) == EXPECTED


@pytest.mark.parametrize(("mark", "as_point", "as_comma"), [(",", 1234, 1.234), (".", 1.234, 1234)])
def test_an_ambiguous_number_needs_the_option(mark, as_point, as_comma, tmp_path):
    path = saved(tmp_path, f"agent;env;seed;score\na;x;0;7\na;x;1;1{mark}234\n")
    with pytest.raises(
        rv.ReverieError, match=rf"line 3: the score '1\{mark}234' may be a fraction or thousands"
    ):
        read(path)
    assert (read(path, "point")[1][3], read(path, "comma")[1][3]) == (as_point, as_comma)


def test_rows_with_steps_are_a_curve(tmp_path):
    path = saved(tmp_path, 'agent,env,seed,score,steps\na,x,0,5,"2,000"\na,x,0,1,1e3\n')
    (score,) = read_scores([path], [], Dialect(), [])
    assert (score.score, score.curve) == (5, [(1000, 1), (2000, 5)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "PPO,Höhle €,01,3\n", "line 5: seed 1 of PPO on Höhle € has a score on line 3 too"),
        ("Title\n\n" + CLEAN + "SAC,Höhle €,1,\n", "line 7: the score is missing"),
        (CLEAN + "SAC,Höhle €,1\n", "line 5: the score is missing"),
        (CLEAN + "SAC,Höhle €,1,NaN\n", "line 5: the score 'NaN' is not a number"),
        (CLEAN + "SAC,Höhle €,1,1e999\n", "line 5: the score '1e999' is not a number"),
        (CLEAN + "SAC,Höhle €,1,12%\n", "line 5: the score '12%' is not a number"),
        (CLEAN + "SAC,Höhle €,1,3,5\n", "line 5: it has 5 cells, and the header 4"),
        (
            CLEAN + 'SAC,Höhle €,1,"3,5"\n',
            "line 5: the score '3,5' is not a number with the decimal mark '.'",
        ),
        (CLEAN + '"SAC,Höhle €,1,3\n', "line 5: it cannot be split"),
        (CLEAN + "sac,Höhle €,1,3\n", "'s?S?..'.*differ only in letter case"),
        (CLEAN.replace("seed", "sed"), "it lacks seed"),
        (CLEAN.replace("score", "score,Score"), "line 1: columns 4 and 5 could both be the score"),
        ("agent,env,seed,score\n", "no rows"),
        ("", "no header"),
    ],
)
def test_a_fault_is_named(text, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.compare(saved(tmp_path, text))


def test_a_table_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(20 * 2**20 + 1)
    with pytest.raises(rv.ReverieError, match="over 20 MiB"):
        rv.compare(tmp_path / "huge.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A2C,E,0,900\n" + CLEAN, "line 1: this row lies above the header"),
        (CLEAN + "SAC,E,Mittelwert,7\n", "line 5: 'Mittelwert' does not look like a seed"),
        (CLEAN + "SAC,Mean,0,7\n", "line 5: 'Mean' does not look like a task"),
        ("agent,env,seed,score,\na,E,0,1,234.5,\n", "line 2: it has 6 cells"),
        ("agent,env,seed,score,notes\na,E,0,0,75,\n", "line 2: it has 6 cells"),
        ('agent,env,seed,score,notes\na,E,0,1,"slow\na,E,1,2,\na,E,2,3,15"\n', "line 2: a quote opens here"),
        ("agent,env,seed,score,steps\na,E,0,1,100003\na,E,0,9,100007\n", "line 3: .* nearly the same step"),
    ],
)
def test_what_would_lose_or_add_a_score_is_refused(text, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        read(saved(tmp_path, text))


def test_another_code_page_can_be_named(tmp_path):
    table = saved(tmp_path, "agent,env,seed,score\nŁódź,E,0,1\n", "cp1250")
    assert read(table, encoding="cp1250") == [("Łódź", "E", "0", 1)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-7", "cp037"])
@pytest.mark.parametrize("agent", ["PPO", "Größe"])
def test_a_stated_encoding_holds_where_the_bytes_would_pass_for_utf_8(encoding, agent, tmp_path):
    table = saved(tmp_path, f"agent,env,seed,score\n{agent},E,0,1\n", encoding)
    assert read(table, encoding=encoding) == [(agent, "E", "0", 1)]


def test_a_stated_encoding_takes_a_mark_and_has_no_fallback(tmp_path):
    assert read(saved(tmp_path, CLEAN, "utf-8-sig"), encoding="utf-8") == EXPECTED
    for encoding in ("utf-8", "hex"):
        with pytest.raises(rv.ReverieError, match=f"is not {encoding} text"):
            read(saved(tmp_path, CLEAN, "cp1252"), encoding=encoding)
