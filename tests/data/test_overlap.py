"""No validation example is trained on, however the sources overlap, and the default set has a sound size."""

import json
import random
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig, EvalSet, MixPart
from launcher.data.builder import DatasetBuilder
from launcher.data.order import splitting, validation
from launcher.data.order.splitting import default_size
from launcher.data.order.stream import ReaderGroup
from tests.data.support import (
    all_rows,
    configure,
    numbered_documents,
    open_data,
    predictions,
    steps,
    write_ids,
    write_jsonl,
)

FILES = {name: numbered_documents(90 + n, 1 + 2000 * n, 14) for n, name in enumerate("abc")}
A, B, C = FILES.values()
PATHS = {  # and the documents that each stands for
    "all": A + B + C,
    "all/a.jsonl": A,
    "all/[ab].jsonl": A + B,
    "linked": A + B + C,
    "link.jsonl": B,
    "twice": A + A + C,
    "copy.jsonl": C,
    "some.jsonl": A[::3] + B[:20],
}
STREAM = {"streaming": True, "stream_lanes": 2, "stream_block": 400}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("overlap")
    for name in ("all", "twice"):
        (root / name).mkdir()
    for name, documents in FILES.items():
        write_ids(root / "all" / f"{name}.jsonl", documents)
    for name in ("copy.jsonl", "some.jsonl"):
        write_ids(root / name, PATHS[name])
    links = {"linked": "all", "link.jsonl": "all/b.jsonl", "twice/z.jsonl": "all/a.jsonl"}
    for link, target in (links | {f"twice/{name}.jsonl": f"all/{name}.jsonl" for name in "ac"}).items():
        (root / link).symlink_to(root / target)
    return root


def pairs_of(documents):
    return {pair for document in documents for pair in pairwise(document)}


class Run:
    """Reads several epochs at each launch, and keeps the position as a checkpoint does."""

    def __init__(self):
        self.step, self.position, self.trained = 0, None, set()

    def launch(self, *datasets, new_phase=True, **keys):
        """Return the predictions that are scored."""
        config = configure(batch=600, **{"seq_len": 32, **keys})
        config = replace(config, train=replace(config.train, new_phase=new_phase))
        with closing(DatasetBuilder(config, 9000, ReaderGroup(), *datasets).corpus(self.position)) as corpus:
            if self.position:
                corpus.train.seek(self.step, self.position, 600 * self.step)
            self.step += 1
            self.trained |= set(predictions(corpus.train.batch(self.step, range(600))))
            self.position = json.loads(json.dumps(corpus.train.position(self.step)))
        sets = corpus.validation.sets() if corpus.validation else []
        return {pair for _, rows, _ in sets for pair in predictions(all_rows(rows))}


paths = st.sampled_from(sorted(PATHS))
layouts = st.fixed_dictionaries(
    {
        "mix": st.lists(paths, min_size=1, max_size=2),
        "eval_path": st.none() | paths,
        "eval_sets": st.lists(paths, max_size=1),
        "eval_fraction": st.sampled_from(["auto", 0.1, 0]),
        "packing": st.sampled_from(["auto", "fit"]),
    }
)


def keys_of(folder, layout):
    return layout | {
        "mix": [MixPart(str(folder / path)) for path in layout["mix"]],
        "eval_path": layout["eval_path"] and str(folder / layout["eval_path"]),
        "eval_sets": [EvalSet("set", str(folder / path)) for path in layout["eval_sets"]],
    }


@settings(max_examples=40)
@given(layouts, st.booleans())
def test_what_is_scored_is_not_trained_on_and_all_else_is(folder, layout, streaming):
    named = pairs_of(
        d for path in filter(None, [layout["eval_path"], *layout["eval_sets"]]) for d in PATHS[path]
    )
    sources, run = [pairs_of(PATHS[path]) for path in layout["mix"]], Run()
    keys = keys_of(folder, layout) | (STREAM if streaming else {})
    if any(source <= named for source in sources):
        with pytest.raises(UsageError, match=r"^Every .* of /.*(is|in) .*validation"):
            run.launch(**keys)
        return
    scored = run.launch(**keys)
    assert named <= scored
    assert scored or not layout["eval_fraction"] or streaming
    assert run.trained == set().union(*sources) - scored


@settings(max_examples=20)
@given(layouts, layouts)
def test_a_later_phase_scores_nothing_that_any_phase_trained_on(folder, first, second):
    run = Run()
    try:
        run.launch(**keys_of(folder, first))
        scored = run.launch(**keys_of(folder, second))
    except UsageError as error:
        assert "Name other validation data" in str(error)
        return
    assert run.launch(**keys_of(folder, second), new_phase=False) == scored
    assert not scored & run.trained


def test_new_validation_data_lose_what_was_trained_on_and_the_order_stays(folder, tmp_path):
    path, run = folder / "all/a.jsonl", Run()
    assert run.launch(path=path, eval_path=str(write_ids(tmp_path / "1.jsonl", A[:9]))) == pairs_of(A[:9])
    other = str(write_ids(tmp_path / "2.jsonl", A[5:12] + B[:3]))
    assert run.launch(path=path, eval_path=other, new_phase=False) == pairs_of(A[5:9] + B[:3])
    assert run.trained == pairs_of(A[9:])
    with pytest.raises(UsageError, match=r"already trained on the examples of the validation data .*3.jsonl"):
        run.launch(path=path, eval_path=str(write_ids(tmp_path / "3.jsonl", A[20:30])), new_phase=False)


def test_a_sample_of_a_large_earlier_source_finds_the_overlap(folder, monkeypatch):
    monkeypatch.setattr(validation, "_SAMPLE_SIZE", 40)
    monkeypatch.setattr(splitting, "_STEP", 50)
    run = Run()
    run.launch(path=folder / "all/[ab].jsonl")
    with pytest.raises(UsageError, match="already trained"):
        run.launch(path=folder / "copy.jsonl", eval_path=str(folder / "some.jsonl"))


def test_a_file_that_was_streamed_cannot_be_scored_later(folder):
    run = Run()
    run.launch(path=folder / "all", **STREAM)
    with pytest.raises(UsageError, match=r"has trained on .*link.jsonl"):
        run.launch(path=folder / "all", eval_path=str(folder / "link.jsonl"), **STREAM)


def test_a_stream_resumes_its_window_when_the_validation_data_change(folder):
    keys = {"path": folder / "all/a.jsonl", "vocab_size": 9000, **STREAM}
    with closing(open_data(eval_path=str(folder / "some.jsonl"), **keys)) as corpus:
        steps(corpus, [1])
        position, expected = corpus.train.position(1), steps(corpus, [2])
    with closing(open_data(eval_path=str(folder / "copy.jsonl"), **keys)) as corpus:
        corpus.train.seek(1, position)
        assert steps(corpus, [2]) == expected


def test_an_example_that_was_cut_shorter_in_an_earlier_phase_is_recognised(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": d, "labels": [-100, -100, *d[2:]]} for d in A + B if d[2:]]
    )
    run = Run()
    run.launch(path=path, seq_len=6, eval_fraction="auto")
    scored = run.launch(path=path, seq_len=32, eval_fraction="auto")
    assert not scored & run.trained


@pytest.mark.parametrize(
    ("split", "eval_split", "held"),
    [("train", "train[:25%]", A[:20]), ("train[:50%]", "train[40%:60%]", A[32:48]), ("train", "train", None)],
)
def test_slices_of_a_split(tmp_path, monkeypatch, split, eval_split, held):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    write_ids(tmp_path / "set/train.jsonl", A[:80])
    run, keys = Run(), {"path": tmp_path / "set", "source": "hub", "split": split, "eval_split": eval_split}
    if held is None:
        with pytest.raises(UsageError, match=r"Every training example of .*set \(train\).* is also in"):
            run.launch(**keys)
        return
    assert run.launch(**keys) == pairs_of(held)
    assert run.trained == pairs_of(A[: 80 if split == "train" else 40]) - pairs_of(held)


def test_datasets_that_overlap():
    whole, run = Dataset.from_dict({"input_ids": A}), Run()
    scored = run.launch(whole, whole.shuffle(seed=0).select(range(20)), source="stdlib")
    assert scored and run.trained == pairs_of(A) - scored


def test_an_excerpt_of_a_long_text_leaves_every_source_that_has_the_text(tmp_path):
    for number, name in enumerate("ab"):
        np.save(tmp_path / f"{name}.npy", np.arange(1, 1501, dtype=np.uint16) + 2000 * number)
    run, mix = Run(), [MixPart(str(tmp_path)), MixPart(str(tmp_path / "a.npy"))]
    scored = run.launch(mix=mix, eval_fraction="auto", eos_id=0)
    assert len(scored) > 400 and not scored & run.trained and len(scored | run.trained) > 2900


def test_a_run_that_began_with_an_overlap_keeps_its_batches(folder):
    path = folder / "all/a.jsonl"
    position = open_data(path).train.position(1)
    position["separation"] = None
    resumed = DatasetBuilder(
        configure(path, eval_path=str(folder / "some.jsonl")), None, ReaderGroup()
    ).corpus(position)
    resumed.train.seek(1, position)
    assert steps(resumed, range(2, 20)) == steps(open_data(path), range(2, 20))


def test_a_validation_example_leaves_training_however_often_it_is_repeated(tmp_path):
    run, path = Run(), write_ids(tmp_path / "a.jsonl", A[:4] * 20)
    scored = run.launch(path=path, eval_path=str(write_ids(tmp_path / "b.jsonl", A[:2])))
    assert scored == pairs_of(A[:2]) and run.trained == pairs_of(A[2:4])
    with pytest.raises(UsageError, match="Every training example"):
        Run().launch(path=path, eval_path=str(write_ids(tmp_path / "c.jsonl", A[:4])))
    assert not Run().launch(path=path, eval_fraction="auto")


def test_a_repeated_example_that_was_trained_on_is_not_scored_later(tmp_path):
    run, path = Run(), write_ids(tmp_path / "a.jsonl", A[:4] * 20)
    run.launch(path=path)
    later = str(write_ids(tmp_path / "b.jsonl", A[2:6]))
    assert run.launch(path=path, eval_path=later, new_phase=False) == pairs_of(A[4:6])


def test_the_default_share_falls_to_a_hundredth_and_has_a_limit():
    sizes = [default_size(total, DataConfig()) for total in (10**4, 10**5, 10**7, 10**12)]
    assert sizes == [1000, 8192, 10**5, 10**6]


def words(rng, count):
    return " ".join(rng.randbytes(2).hex() for _ in range(count))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("count", "least", "most"), [(8, 0, 0), (200, 20, 40), (5000, 310, 360)])
def test_the_size_of_the_default_validation_set(tmp_path, streaming, count, least, most):
    rng = random.Random(count)
    rows = [{"prompt": words(rng, 3), "completion": words(rng, 2)} for _ in range(count)]
    keys = {"eval_fraction": "auto", "seq_len": 64, "streaming": streaming}
    with closing(open_data(write_jsonl(tmp_path / "a.jsonl", rows), **keys)) as corpus:
        scored = len(predictions(all_rows(corpus.validation))) if corpus.validation else 0
    assert least <= scored / 10 <= most


@pytest.mark.parametrize("sizes", [[4000, 4000, 30], [40] * 60])
def test_the_default_validation_set_takes_no_whole_text_file(tmp_path, sizes):
    for number, size in enumerate(sizes):
        (tmp_path / f"{number:02}.txt").write_text(chr(60 + number) * size)
    rows = all_rows(open_data(tmp_path, eval_fraction="auto", seq_len=64).validation)
    taken = np.bincount(rows.tokens[rows.is_text], minlength=257)[60 : 60 + len(sizes)]
    assert taken.sum() >= sum(sizes) / 11 and np.count_nonzero(taken) > 1
    assert (taken <= (np.array(sizes) + 1) / 2).all()
