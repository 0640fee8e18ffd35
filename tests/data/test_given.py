"""A Dataset handed to the trainer is read as the same rows in a file are."""

from contextlib import closing

import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets

from launcher.common.errors import UsageError
from launcher.data.builder import DatasetBuilder
from launcher.data.corpus import open_corpus, open_validation
from launcher.data.order.stream import ReaderGroup
from tests.data.support import all_rows, configure, numbered_documents, open_data, steps, write_jsonl
from tests.ranks import on_ranks

TEXTS = [{"text": f"row {number} " * (number % 5 + 1)} for number in range(40)]
PAIRS = [{"q": f"{number} twice?", "a": str(2 * number)} for number in range(40)]
IDS = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in numbered_documents(40)]
CHATS = [
    {"messages": [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": row["a"]}]}
    for row in PAIRS
]


def opener(dataset=None, eval_dataset=None, **keys):
    return DatasetBuilder(
        configure(**{"source": "stdlib", **keys}), None, ReaderGroup(), dataset, eval_dataset
    )


def served(corpus):
    held_out = corpus.validation and all_rows(corpus.validation).labels.tolist()
    return steps(corpus, range(1, 12)), held_out, corpus.vocab_size, corpus.chat


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (TEXTS, {}),
        (PAIRS, {"field": "q"}),
        (PAIRS, {"prompt_field": "q", "completion_field": "a", "packing": "fit"}),
        (CHATS, {"packing": "none", "seq_len": 48}),
        (IDS, {}),
    ],
)
def test_every_kind_of_row_gives_the_batches_of_a_file(tmp_path, rows, keys):
    keys = {"eval_fraction": 0.2, **keys}
    expected = served(open_data(write_jsonl(tmp_path / "a.jsonl", rows), **keys))
    assert expected[1]
    assert served(opener(Dataset.from_list(rows), **keys).corpus()) == expected


def test_held_out_rows_may_be_given_with_or_without_the_training_rows(tmp_path):
    train, held_out = Dataset.from_list(TEXTS[:30]), Dataset.from_list(TEXTS[30:])
    path, eval_path = (str(write_jsonl(tmp_path / f"{len(rows)}.jsonl", rows)) for rows in (train, held_out))
    expected = served(open_data(path, eval_path=eval_path))
    for mixed in (
        opener(train, held_out, eval_fraction=0.2),
        opener(train, eval_path=eval_path),
        opener(None, held_out, source="files", path=path),
    ):
        assert served(mixed.corpus()) == expected
    assert all_rows(opener(None, held_out).validation()).labels.tolist() == expected[1]


def test_the_cache_goes_by_the_rows_and_not_by_the_fingerprint(tmp_path):
    whole = Dataset.from_list(TEXTS)
    views = [
        whole,
        whole.shuffle(seed=1),
        whole.select(range(1, 40)),
        whole.select([3, 1, 2]),
        whole.map(lambda row: {"text": row["text"].upper()}),
        concatenate_datasets([whole.select(range(7)), whole.shuffle(seed=2)]),
    ]
    for number, view in enumerate(views):
        view._fingerprint = "alike"
        expected = served(open_data(write_jsonl(tmp_path / f"{number}.jsonl", view)))
        assert served(opener(view, cache_dir=str(tmp_path)).corpus()) == expected
    again = Dataset.from_list(TEXTS).shuffle(seed=1)
    opener(again, cache_dir=str(tmp_path)).corpus()
    assert len(list(tmp_path.glob("*/tokens/*/"))) == len(views)


def test_a_format_changes_no_row_and_its_choice_of_columns_holds():
    both = Dataset.from_list([ids | text for ids, text in zip(IDS, TEXTS, strict=True)])
    as_ids, as_text = (served(opener(Dataset.from_list(rows)).corpus()) for rows in (IDS, TEXTS))
    for form in ("torch", "pandas"):
        assert served(opener(both.with_format(form)).corpus()) == as_ids
    assert served(opener(both.with_format("numpy", columns=["text"])).corpus()) == as_text
    assert served(opener(both.with_format("numpy", ["text"], output_all_columns=True)).corpus()) == as_ids


ROWS = Dataset.from_list(TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": DatasetDict(train=ROWS, test=ROWS)}, "`dataset` has the splits train, test"),
        ({"eval_dataset": ROWS.to_iterable_dataset()}, "`eval_dataset` is an IterableDataset"),
        ({"dataset": TEXTS}, "is a list; pass a datasets.Dataset"),
        ({"dataset": ROWS.with_transform(dict)}, r"has a transform.*\.map\("),
        ({"dataset": ROWS, "source": "files", "path": "a.txt"}, "leave out data.path"),
        ({"eval_dataset": ROWS, "eval_path": "a.txt"}, "leave out data.eval_path"),
        ({"dataset": ROWS, "streaming": True}, "data.streaming=false"),
        ({"dataset": ROWS.select([])}, "<dataset> is empty"),
        ({"dataset": Dataset.from_list(PAIRS)}, "<dataset>, row 0: there is no field .* 'q', 'a'"),
        ({"dataset": Dataset.from_dict({"input_ids": [[1, 2], [3, -4]]})}, "<dataset>, row 1: the id -4"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        opener(**arguments).corpus()


def test_a_run_goes_on_only_with_the_same_rows(tmp_path):
    first = opener(ROWS, eval_fraction=0.1).corpus()
    expected, position = steps(first, [4]), first.train.position(3)
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    for keys in ({"dataset": Dataset.from_list(TEXTS)}, {"source": "files", "path": file}):
        again = opener(**keys, eval_fraction=0.1).corpus(position)
        again.train.seek(3, position)
        assert steps(again, [4]) == expected

    with pytest.raises(UsageError, match=r"was <dataset> \(hash .* is now <dataset> \(hash"):
        opener(ROWS.shuffle(seed=0), eval_fraction=0.1).corpus(position).train.seek(3, position)
    with pytest.raises(UsageError, match=r"trains on a Dataset.*data.path=FILE data.eval_fraction=0.1"):
        opener(eval_fraction=0.1).corpus(position)
    with pytest.raises(UsageError, match="validation data came from a Dataset"):
        opener(eval_fraction=0.1).validation(position)
    assert len(opener(eval_path=str(file)).validation(position)) > 0


def test_a_run_does_not_go_on_without_its_held_out_rows(tmp_path):
    keys = {"source": "files", "path": write_jsonl(tmp_path / "a.jsonl", TEXTS), "eval_fraction": 0.1}
    position = opener(None, ROWS.select([3]), **keys).corpus().train.position(0)
    with pytest.raises(UsageError, match="is scored on a Dataset"):
        opener(**keys).corpus(position)
    with pytest.raises(UsageError, match="validation data came from a Dataset"):
        opener(**keys).validation(position)


def _open_on_a_rank(world):
    config, own = configure(source="stdlib"), ROWS.shuffle(seed=world.rank)
    with closing(open_corpus(config, world, None, ROWS.shuffle(seed=5))) as corpus:
        seen = [steps(corpus, [1, 2])]
    for open_, datasets in (
        (open_corpus, [own]),
        (open_corpus, [ROWS, own.select(range(9))]),
        (open_validation, [None, own]),
    ):
        with pytest.raises(UsageError) as caught:
            open_(config, world, None, *datasets)
        seen.append(str(caught.value).partition(" data than")[0])
    return seen


def test_ranks_must_hold_the_same_rows():
    batches = steps(opener(ROWS.shuffle(seed=5)).corpus(), [1, 2])
    refusals = [f"Rank 1 reads other {part}" for part in ("training", "validation", "validation")]
    assert on_ranks(2, _open_on_a_rank, device="cpu") == [[batches, *refusals]] * 2
