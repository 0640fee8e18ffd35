"""Tokenizers, chat templates, and which tokens the loss is on."""

import sys

import pytest

from launcher.common.errors import UsageError
from launcher.data.chat.messages import Conversation
from launcher.data.tokenize.tokenizer import load_tokenizer
from tests.data.support import EOS, configure, open_data, preview, write_jsonl

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes "},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "Say no"},
]
EACH = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}<go>assistant\n{% endif %}"
CHATML = EACH.replace("BODY", "<go>{{ m.role }}\n{{ m.content }}<stop>\n")


def make_tokenizer(folder, template=CHATML):
    """A small BPE with merges, that puts <s> before a text and ends turns with a token other than </s>."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    specials = ["<s>", "</s>", "<go>", "<stop>"]
    trained.train_from_iterator(
        ["Say yes no assistant user"] * 3, show_progress=False, special_tokens=specials
    )
    backend = Tokenizer.from_str(trained.to_str())
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(4)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def chat_ids(tokenizer):
    ids, _ = next(tokenizer.encode_transcripts([tokenizer.transcribe(Conversation(CHAT, [2, 4]))]))
    return ids.tolist()


def shown(tmp_path, row, **keys):
    """The one document of a file, with its supervised tokens marked."""
    config = configure(
        write_jsonl(tmp_path / "a.jsonl", [row]), **{"seq_len": 256, "packing": "none", **keys}
    )
    return preview(config, 1).partition("--- document 1\n")[2]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<go>{{ m.role }}\n{{ m.content }}<stop>\n", ["yes <stop>", "Say no<stop>"]),
        ("<go>{{ m.role }}\n{{ m.content | trim }} </s>", ["yes </s>", "Say no </s>"]),
        (
            "<go>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<stop>"
            "{% endgeneration %}{% else %}{{ m.content }}<stop>{% endif %}\n",
            ["yes <stop>", "Say no<stop>"],
        ),
        # As reasoning models do, this renders a turn differently once it is not the last.
        (
            "<go>{{ m.role }}\n{{ '(hm)\n' if loop.last else '' }}{{ m.content }}<stop>",
            ["yes <stop>", "(hm)\nSay no<stop>"],
        ),
    ],
)
def test_the_loss_is_on_assistant_turns_and_their_stop_tokens(tmp_path, body, expected):
    from transformers import AutoTokenizer

    name = make_tokenizer(tmp_path / "tokenizer", EACH.replace("BODY", body))
    text = shown(tmp_path, {"messages": CHAT}, tokenizer=name)
    assert [part.partition("]]")[0] for part in text.split("[[")[1:]] == expected
    assert (
        chat_ids(load_tokenizer(name))
        == AutoTokenizer.from_pretrained(name).apply_chat_template(CHAT)["input_ids"]
    )


def test_tools_and_tool_calls(tmp_path):
    body = "<go>{{ m.content }}{% for c in m.tool_calls %}call {{ c.name }}{% endfor %}<stop>"
    name = make_tokenizer(tmp_path / "tokenizer", "{{ tools | tojson }}" + EACH.replace("BODY", body))
    messages = [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]
    text = shown(tmp_path, {"messages": messages, "tools": [{"name": "f"}]}, tokenizer=name)
    assert text == '[{"name": "f"}]<go>Say yes<stop><go>[[call f<stop>]]'


def test_a_template_cannot_see_the_day(tmp_path):
    name = make_tokenizer(tmp_path / "tokenizer", "{{ strftime_now('%Y') }}" + CHATML)
    assert shown(tmp_path, {"messages": CHAT}, tokenizer=name).startswith("2024<go>")


def test_prompt_and_completion(tmp_path):
    name = make_tokenizer(tmp_path / "tokenizer")
    row, fields = {"q": "Say yes", "a": 72}, {"prompt_field": "q", "completion_field": "a"}
    chat = "<go>user\nSay yes<stop>\n<go>assistant\n"
    assert shown(tmp_path, row, tokenizer=name, **fields) == f"{chat}[[72<stop>]]\n"
    assert shown(tmp_path, row, tokenizer=name, chat=False, **fields) == "<s>Say yes[[72</s>]]"
    assert shown(tmp_path, row, **fields) == "Say yes[[72<|endoftext|>]]"
    assert shown(tmp_path, row, chat=True, **fields) == "user: Say yes\nassistant: [[72<|endoftext|>]]"

    tokenizer = load_tokenizer(name)
    assert tokenizer.decode(tokenizer.encode_chat_prompt("Say yes")) == chat
    assert tokenizer.decode([*tokenizer.encode_prompt("Say yes"), 10**6]) == "<s>Say yes"
    assert tokenizer.decode(tokenizer.stop_ids) == "</s><stop>"


def test_other_spellings_of_a_conversation(tmp_path):
    expected = "user: a\nassistant: b<|endoftext|>user: c\nassistant: [[d<|endoftext|>]]"
    turns = [{"from": role, "value": text} for role, text in zip(["Human", "gpt"] * 2, "abcd", strict=True)]
    assert shown(tmp_path, {"prompt": turns[:3], "completion": turns[3:]}) == expected
    assert shown(tmp_path, {"talk": turns[2:]}, field="talk") == "user: c\nassistant: [[d<|endoftext|>]]"


def test_text_is_framed_and_never_truncated(tmp_path):
    name = make_tokenizer(tmp_path / "tokenizer")
    assert shown(tmp_path, {"text": "Say yes no " * 3}, tokenizer=name) == f"<s>[[{'Say yes no ' * 3}</s>]]"


def test_identity_follows_content_and_a_change_is_refused(tmp_path):
    first = make_tokenizer(tmp_path / "first")
    load_tokenizer(first).save_pretrained(tmp_path / "copy")
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "Say yes"}])
    position = open_data(file, tokenizer=first).train.position(0)
    open_data(file, tokenizer=str(tmp_path / "copy")).train.seek(0, position)
    with pytest.raises(UsageError, match=r"data.tokenizer was .*first \(hash \w+\) and is now bytes"):
        open_data(file).train.seek(0, position)


def test_the_byte_tokenizer_exports_with_the_same_ids(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig

    ours = load_tokenizer("bytes")
    ours.save_pretrained(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)  # as in an export, where it could sway the choice of class
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = " " + "".join(map(chr, range(0x800))) + "€ 😀 , ."
    assert theirs(text)["input_ids"] == ours.encode_prompt(text)
    assert theirs.decode(ours.encode_prompt(text)) == text
    assert (theirs.eos_token_id, len(theirs)) == (EOS, ours.vocab_size)
    assert theirs.apply_chat_template(CHAT)["input_ids"] == chat_ids(ours)
    prompt = theirs.apply_chat_template(CHAT[1:2], add_generation_prompt=True)["input_ids"]
    assert prompt == ours.encode_chat_prompt("Say yes")
    assert ours.decode([104, 255, 31_999, 105]) == "h\ufffdi"


def test_what_cannot_be_tokenised_is_explained(tmp_path, monkeypatch):
    from transformers import GPT2Config

    GPT2Config().save_pretrained(tmp_path / "weights")
    with pytest.raises(UsageError, match=r"weights.*Set data.tokenizer"):
        load_tokenizer(str(tmp_path / "weights"))
    with pytest.raises(UsageError, match="has no chat template"):
        shown(tmp_path, {"messages": CHAT}, tokenizer=make_tokenizer(tmp_path / "base", None))
    strict = make_tokenizer(tmp_path / "strict", "{{ raise_exception('no system turn') }}")
    with pytest.raises(UsageError, match=r"line 1: the chat template refuses it \(no system turn\)"):
        shown(tmp_path, {"messages": CHAT}, tokenizer=strict)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install transformers"):
        load_tokenizer(str(tmp_path / "weights"))


@pytest.mark.download
def test_smollm2_whose_template_has_no_generation_marks(tmp_path):
    text = shown(tmp_path, {"messages": CHAT[1:]}, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert text.endswith(
        "<|im_start|>user\nSay yes<|im_end|>\n<|im_start|>assistant\n[[yes <|im_end|>]]\n"
        "<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n[[Say no<|im_end|>]]\n"
    )
    assert text.count("[[") == 2


def test_the_bytes_of_a_texts_tokens_add_up_to_its_utf8_length(tmp_path):
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "n", "o", "é", "▁n", "▁no"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "n"), ("▁n", "o")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "pieces")

    text = "Say no é 日本 no"
    for name in ("bytes", make_tokenizer(tmp_path / "byte-level"), str(tmp_path / "pieces")):
        tokenizer = load_tokenizer(name)
        ids = [*tokenizer.bos_ids, *tokenizer.encode([text])[0], tokenizer.eos_id]
        assert tokenizer.token_bytes()[ids].sum() == len(text.encode()), name
