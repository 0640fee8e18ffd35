"""The chat template and the stop tokens are found wherever transformers finds them."""

import json
from pathlib import Path

import pytest
import transformers

import launcher
from launcher.common.errors import UsageError
from launcher.data.tokenize.tokenizer import load_tokenizer, open_tokenizer
from tests.data.support import open_data, write_jsonl
from tests.data.test_tokenizers import CHATML, make_tokenizer, shown

END, GO, STOP = 1, 2, 3
OTHER_TEMPLATE = CHATML.replace("{{ m.role }}", "[{{ m.role }}]")


def write_files(folder, files):
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)


def bare_tokenizer(folder, end="</s>"):
    make_tokenizer(folder)
    for file in folder.iterdir():
        if file.name != "tokenizer.json":
            file.unlink()
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("</s>", end))
    return str(folder)


@pytest.mark.parametrize("own_template", [None, CHATML])
@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_template_is_that_of_the_processor(tmp_path, file, own_template):
    folder = make_tokenizer(tmp_path, own_template)
    write_files(folder, {"processor_config.json": {}, file: {"chat_template": OTHER_TEMPLATE}})
    found, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "yes"}]
    expected = theirs.apply_chat_template(
        chat, chat_template=found["chat_template"], add_generation_prompt=True
    )
    assert load_tokenizer(folder).encode_chat_prompt("yes") == expected["input_ids"]


def test_a_template_that_is_found_now_keeps_the_tokenizer_of_a_stored_run_and_changes_its_tokens(tmp_path):
    folder, pair = make_tokenizer(tmp_path / "tokenizer", None), {"prompt": "Say", "completion": "yes"}
    identity = load_tokenizer(folder).identity
    for template in (CHATML, OTHER_TEMPLATE):
        write_files(folder, {"chat_template.json": {"chat_template": template}})
        assert ("[user]" in shown(tmp_path, pair, tokenizer=folder)) == (template == OTHER_TEMPLATE)
        assert load_tokenizer(folder).identity == identity


@pytest.mark.parametrize(
    ("config", "generation"),
    [({"eos_token_id": [END, GO]}, None), ({"eos_token_id": STOP}, {"eos_token_id": [GO, END]})],
)
def test_generation_stops_where_transformers_does(tmp_path, config, generation):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=300, **shape, **config)
    ).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    make_tokenizer(write_files(tmp_path, {"generation_config.json": generation} if generation else {}), None)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id
    assert set(load_tokenizer(str(tmp_path)).stop_ids) == set(theirs)

    overridden = launcher.load_config(
        ["model=hf", f"model.path={tmp_path}", "+model.overrides.eos_token_id=3"]
    )
    assert open_tokenizer(overridden).stop_ids == [END, STOP]


@pytest.mark.parametrize(
    ("end", "files", "keys", "expected"),
    [
        ("</s>", {}, {}, "</s>"),
        ("<fin>", {"config.json": {"model_type": "llama", "eos_token_id": END}}, {}, "<fin>"),
        ("<fin>", {"generation_config.json": {"eos_token_id": [STOP, END]}}, {}, "<stop>"),
        ("<fin>", {}, {"eos_token": "<fin>"}, "<fin>"),
        ("<fin>", {}, {"eos_token": "<new>", "special_tokens": ["<new>"]}, "<new>"),
        ("</s>", {}, {"eos_token": ""}, ""),
    ],
)
def test_a_bare_tokenizer_ends_its_texts(tmp_path, end, files, keys, expected):
    folder = write_files(bare_tokenizer(tmp_path / "tokenizer", end), files)
    corpus = open_data(write_jsonl(tmp_path / "a.jsonl", [{"text": "yes"}]), tokenizer=folder, **keys)
    rows = corpus.train.batch(1, range(1))
    assert corpus.tokenizer.decode(rows.tokens[0][rows.is_text[0]].tolist()) == f"<s>yes{expected}"
    corpus.tokenizer.save_pretrained(tmp_path / "export")
    assert (transformers.AutoTokenizer.from_pretrained(tmp_path / "export").eos_token or "") == expected


@pytest.mark.parametrize(
    ("keys", "message"), [({}, "names no end token"), ({"eos_token": "<fni>"}, "is no special token")]
)
def test_an_end_token_that_cannot_be_known_is_refused(tmp_path, keys, message):
    folder = bare_tokenizer(tmp_path / "tokenizer", "<fin>")
    with pytest.raises(UsageError, match=message):
        open_data(write_jsonl(tmp_path / "a.jsonl", [{"text": "yes"}]), tokenizer=folder, **keys)


@pytest.mark.parametrize(("typed", "value"), [("", ""), ("</s>", "</s>"), ("<|im_end|>", "<|im_end|>")])
def test_the_end_token_can_be_typed_as_it_is(typed, value):
    assert launcher.load_config([f"data.eos_token={typed}"]).data.eos_token == value
