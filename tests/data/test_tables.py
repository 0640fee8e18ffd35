"""The header and the quotes of CSV and TSV files, and records that nest too deeply."""

import csv
import json

import pytest

from launcher.common.errors import UsageError
from launcher.data.read.records import BadRecord, load_json
from tests.data.support import open_data, steps, texts_of


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.csv"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nSum?,four\nWhat is in a .txt?,text\nHamlet?,Shakespeare\n",
        "question,answer\n\nWhat is in a .txt?,text\nHamlet?,Shakespeare\n",
        "question, answer\nKind, text\nHamlet?, Shakespeare\n",
        "question, answer\nKind,text\nHamlet?,Shakespeare\n",
        "question;answer\nKinds;sound,text\nHamlet?;Shakespeare\n",
        ",question,answer\n0,Kind,text\n1,Hamlet?,Shakespeare\n",
        'question,answer\nKinds,"sound\ntext\nfilm"\nHamlet?,Shakespeare\n',
        "A quiz\n\nquestion,answer\nprompt,completion\nHamlet?,Shakespeare\n",
        "answer\nfour\ntext\nShakespeare\n",
        "answer\n\ntext\nShakespeare\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(write, content):
    with pytest.raises(
        UsageError, match=r"the fields are ('question', )?'answer'. Name yours with data.field"
    ):
        texts_of(write(content))
    assert texts_of(write(content), field="answer")[-1] == "Shakespeare"


@pytest.mark.parametrize(
    "above",
    [
        "Report\n",
        "Report,,\n,,\n",
        "Texts of May, June, July\n",
        "Exported:,2020-01-01,noon\n",
        "# a,b,c\n",
        "By,Ann\n\n",
    ],
)
def test_a_title_above_the_header(write, above):
    assert texts_of(write(f"{above}id,text,score\n1,one,2\n")) == ["one"]


def test_a_title_does_not_hide_the_fields_from_the_message(write):
    with pytest.raises(UsageError, match="the fields are 'id', 'body'"):
        texts_of(write("Report\n\nid,body\n1,one\n"))


STRAY = ['"An opening quote only', "Plain.", 'He is 6 foot 2"', "Last."]


@pytest.mark.parametrize("row", ["{n}\t{text}", "{n},{text}", "{text};{n}", "a|{text}|b"])
@pytest.mark.parametrize("texts", [STRAY, [STRAY[0], STRAY[2]], ['"Hello" he said', "Last."]])
def test_stray_quotes_are_named_and_the_cure_gives_each_row(write, row, texts):
    lines = [row.format(n="id", text="text"), *(row.format(n=n, text=text) for n, text in enumerate(texts))]
    file = write("\n".join(lines), "rows.tsv")
    with pytest.raises(UsageError, match=r"line 2: a quote .*data.quoting=false"):
        texts_of(file, skip_bad_rows=True)
    assert texts_of(file, quoting=False) == texts


@pytest.mark.parametrize("more", [[], ["Well, then."], ['"Hello"', '"Yes, you"']])
def test_stray_quotes_in_a_single_column_are_refused(write, more):
    file = write("\n".join(["text", *STRAY, *more]))
    assert len(texts_of(file, quoting=True)) == 2 + len(more)  # and the cache must not hide the refusal
    with pytest.raises(UsageError, match=r'line 2: a quote \("\) joins 3 lines .*data.quoting=false'):
        texts_of(file)
    assert texts_of(file, quoting=False) == STRAY + more


@pytest.mark.parametrize(
    "texts",
    [["One\ntwo", "Three\nfour"], ["Plain", 'Say\n"yes"'], ["One\ntwo", "Plain", "Well, then", "No, thanks"]],
)
def test_a_single_column_from_a_csv_writer_may_hold_line_ends(tmp_path, texts):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    assert texts_of(tmp_path / "a.csv") == texts


def test_cells_with_line_ends_are_not_suspected(tmp_path):
    texts = ["Dear Ann,\nyes, I will", "def f(a,b):\n  return g(a,b)", "It cost\n1,000\nor so\nthey say"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    assert texts_of(tmp_path / "a.csv") == texts


def test_quotes_that_do_enclose_a_cell_can_be_trusted(write):
    file = write('id,text\n1,"a table\n2,3"\n')
    with pytest.raises(UsageError, match=r"data\.quoting=true"):
        texts_of(file)
    assert texts_of(file, quoting=True) == ["a table\n2,3"]


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("depth", [100, 600, 100_000])
@pytest.mark.parametrize("form", ['{"text": "a"}\n%s\n', '[{"text": "a"},\n%s]'])
def test_a_record_that_nests_too_deeply_is_refused(write, form, depth):
    file = write(form % f'{{"text": "b", "notes": {nested(depth)}}}', "a.json")
    for streaming in (False, True):
        with pytest.raises(UsageError, match=r"a.json, line 2: .* more than 100 deep, which is the limit"):
            steps(open_data(file, streaming=streaming), [1])


def test_a_deep_record_can_be_skipped(write):
    file = write(f'{{"text": "a"}}\n{{"text": "b", "notes": {nested(100)}}}\n', "a.jsonl")
    assert texts_of(file, skip_bad_rows=True) == ["a"]


def test_json_in_a_cell():
    assert load_json(nested(100)) == json.loads(nested(100))
    assert load_json(json.dumps("[" * 500)) == "[" * 500
    for depth in (101, 100_000):
        with pytest.raises(BadRecord, match="more than 100 deep"):
            load_json(nested(depth))
    with pytest.raises(json.JSONDecodeError):
        load_json("[1,")
