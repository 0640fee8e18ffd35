"""Dataset layouts that people use, each with the documents that its authors mean.

The column names come from the registries and converters of LlamaFactory, axolotl, ms-swift, open-instruct and
trl, and from well-known datasets. The rows are our own.
"""

import json
import re
from dataclasses import dataclass, field, replace

from launcher.config.schema import ObjectiveConfig
from launcher.data.builder import DatasetBuilder
from launcher.data.order.stream import ReaderGroup
from tests.data.support import configure, preview, write_jsonl

Q, A, BAD = "Name a fruit.", "A pear.", "Granite."
PASSAGE = "The orchard grows only pears."


def user(text=Q, **more):
    return {"role": "user", "content": text, **more}


def answer(text=A, **more):
    return {"role": "assistant", "content": text, **more}


def said(role, text, **more):
    return {"from": role, "value": text, **more}


def turn(question=Q, reply=A):
    """Return one exchange as the byte tokenizer writes it, with $ for the end token."""
    return f"user: {question}\nassistant: [[{reply}$]]"


def chatml(*turns):
    """Return ChatML text. A turn whose role is `learnt` is an answer that carries the loss."""
    return "".join(
        f"<|im_start|>assistant\n[[{text}<|im_end|>]]\n"
        if role == "learnt"
        else f"<|im_start|>{role}\n{text}<|im_end|>\n"
        for role, text in turns
    )


def documents(path, dpo=False, **keys):
    """Return every document of the data as text, with the supervised tokens between [[ and ]]."""
    keys = {"seq_len": 1024, "packing": "none", "shuffle": False, "chat": True, **keys}
    config = configure(path, **keys)
    if dpo:
        config = replace(config, objective=ObjectiveConfig(name="dpo"))
    (size,) = DatasetBuilder(config, None, ReaderGroup()).corpus().sizes
    text = re.sub(r"\n\n=== sequence.*", "", preview(config, size.sequences)).replace("<|endoftext|>", "$")
    return re.split(r"\n--- document \d+\n", text)[1:]


@dataclass(frozen=True)
class Layout:
    """`meant` is None if the rows cannot be trained on. With a `cure`, they are refused until it is added."""

    name: str
    rows: list
    meant: list | None
    keys: dict = field(default_factory=dict)
    refusal: str | None = None
    cure: dict | None = None

    def read(self, folder, **more):
        return documents(write_jsonl(folder / "rows.jsonl", self.rows), **self.keys | more)


def named(prompt, completion, **more):
    return {"prompt_field": prompt, "completion_field": completion, **more}


CHAT, SHAREGPT = [user(), answer()], [said("human", Q), said("gpt", A)]
SECOND_TRY = f"user: {Q}\nassistant: {BAD}$" + turn("Again.")
PAIR = [turn(), turn(reply=BAD)]
DPO, CHATML, PLAIN = {"dpo": True}, {"chat_template": "chatml"}, {"chat": "auto"}
TEXT = ["P[[ears ripen late.$]]"]
CALL = '<tool_call>{"name": "pick", "arguments": {"tree": 3}}</tool_call>'


def corpus(name, **columns):
    return Layout(name, [{"text": "Pears ripen late.", **columns}], TEXT, PLAIN)


def retried(**flag):
    return [user(), answer(BAD, **flag), user("Again."), answer()]


# fmt: off
ORDINARY = [
    corpus("FineWeb-Edu", id="<urn:uuid:1>", dump="CC-MAIN-2024-10", url="a.org/b", date="2024-02-21",
           file_path="a/b.warc.gz", language="en", language_score=0.9, token_count=4, score=2.6, int_score=3),
    corpus("C4", timestamp="2019-04-25 12:57:54", url="a.org/b"),
    corpus("the Pile", meta={"pile_set_name": "Pile CC"}),
    corpus("Wikipedia", id="12", url="a.org/Pear", title="The common pear"),
    corpus("Dolma", id="1", added="2023-04-07", created="2020-01-01", source="common crawl", version="v1",
           metadata={"length": 17}, attributes={"dedupe": []}),
    corpus("DCLM", url="a.org", warcinfo="robots: classic\r\nhostname: a", previous_word_count=3,
           language_id_whole_page_fasttext={"en": 0.9}, bff_contained_ngram_count_before_dedupe=0),
    corpus("Cosmopedia", prompt="Write a page about pears.", text_token_length=4, seed_data="web samples",
           format="blog post", audience="young children"),
    corpus("IMDB as text", label=0),
    Layout("The Stack", [{"content": "Pears ripen late.", "hexsha": "ab", "max_stars_repo_licenses": ["MIT"],
           "ext": "py", "alphanum_fraction": 0.7}], TEXT, {"field": "content"}),
    Layout("UltraChat", [{"prompt": Q, "prompt_id": "f0", "messages": CHAT}], [turn()]),
    Layout("Tulu 3", [{"id": "oasst1_5", "messages": CHAT, "source": "ai2-adapt-dev/oasst1"}], [turn()]),
    Layout("OpenHermes 2.5", [{
        "conversations": [said("human", Q, weight=None), said("gpt", A, weight=1.0)], "source": "airoboros",
        "category": "orca", "custom_instruction": False, "skip_prompt_formatting": False, "topic": "Fruit",
        "model_name": "GPT-4", "model": "gpt", "avatarUrl": "a.png", "views": 3, "hash": [1, 2], "idx": "7",
        "title": "On fruit", "language": "English", "system_prompt": None}], [turn()]),
    Layout("GSM8K", [{"question": Q, "answer": A}], [turn()], named("question", "answer")),
    Layout("NuminaMath", [{"source": "synthetic_math", "problem": Q, "solution": A, "messages": CHAT}],
           [turn()]),
    Layout("OpenMathInstruct 2", [{"problem": Q, "generated_solution": A, "expected_answer": "pear",
           "problem_source": "math"}], [turn()], named("problem", "generated_solution")),
    Layout("OpenOrca", [{"id": "t0.1", "system_prompt": "Be brief.", "question": Q, "response": A}],
           ["system: Be brief.\n" + turn()], named("question", "response")),
    Layout("Daring-Anteater", [{"system": "", "mask": "User", "dataset": "synthetic_conv", "conversations": [
        said("User", Q, label=None), said("Assistant", A, label=None)]}], [turn()]),
    Layout("Llama-Nemotron", [{"input": [user()], "output": A, "category": "chat", "license": "cc-by-4.0",
           "reasoning": "off", "generator": "Llama 3", "used_in_training": "Ultra, Nano", "version": "v1",
           "system_prompt": "detailed thinking off"}], ["system: detailed thinking off\n" + turn()],
           named("input", "output")),
    *(
        Layout(f"UltraFeedback {name}", [{"prompt": Q, "prompt_id": "f0", "chosen": CHAT, "messages": CHAT,
               "rejected": [user(), answer(BAD)], "score_chosen": 8.0, "score_rejected": 2.0}], meant, keys)
        for name, meant, keys in [("for DPO", PAIR, DPO), ("for SFT", [turn()], {})]
    ),
    Layout("Tulu 3 preferences", [{"id": "p1", "source": "if", "prompt": Q, "chosen": CHAT,
           "rejected": [user(), answer(BAD)], "chosen_rating": 4.5, "rejected_model": "tiny"}], PAIR, DPO),
]

OTHERS = [
    # LlamaFactory
    Layout("KTO chats with a label", [{"messages": CHAT, "label": True},
           {"messages": [user(), answer(BAD)], "label": False}], [turn()]),
    Layout("Alpaca with kto_tag", [{"instruction": Q, "output": A, "kto_tag": True},
           {"instruction": Q, "output": BAD, "kto_tag": False}], [turn()]),
    Layout("kto-mix-15k", [{"prompt": [user()], "completion": CHAT, "label": True}], [turn()]),
    Layout("ShareGPT preferences", [{"conversations": SHAREGPT[:1], "chosen": said("gpt", A),
           "rejected": said("gpt", BAD)}], PAIR, DPO),
    Layout("Orca pairs with no chat template", [{"system": "Be brief.", "question": Q, "chosen": A,
           "rejected": BAD}], [f"Be brief.\n\n{Q}[[{text}$]]" for text in (A, BAD)],
           DPO | PLAIN | {"prompt_field": "question"}),
    Layout("Alpaca with its text column", [{"instruction": Q, "input": "", "output": A,
           "text": f"Below is a task.\n\n### Instruction:\n{Q}\n\n### Response:\n{A}"}], [turn()]),
    Layout("Alpaca with history and no chat template", [{"instruction": "Again.", "output": A,
           "history": [[Q, BAD]]}], [SECOND_TRY], PLAIN, "'history'.*data.chat=true", {"chat": True}),
    Layout("audio chats", [{"messages": [user("<audio>What fell?"), answer()], "audios": ["a.wav"]}], None,
           refusal="'audios'.*not supported"),
    Layout("LMSYS-Chat-1M", [{"conversation_id": "c1", "model": "vicuna", "conversation": CHAT, "turn": 1,
           "language": "English", "openai_moderation": [{"flagged": False}], "redacted": False}], [turn()]),
    # axolotl
    Layout("messages with a train flag", [{"messages": retried(train=False)}], [SECOND_TRY]),
    Layout("messages with train_detail", [{"messages": [user(), answer(train_detail=[
        {"begin_offset": 0, "end_offset": 1, "train": False}])]}], None, refusal="'train_detail'"),
    Layout("content parts with a train flag", [{"messages": [user(), answer([
        {"type": "text", "text": BAD, "train": False}, {"type": "text", "text": A, "train": True}])]}], None,
        refusal="'train'"),
    Layout("article, question and answer", [{"article": PASSAGE, "question": Q, "answer": A}],
           [turn(f"{PASSAGE}\n\n{Q}")], named("question", "answer"), "'article'",
           {"columns": {"article": "context"}}),
    Layout("multiple choice", [{"question": Q, "choices": [A, BAD], "solution": A}],
           [turn(f"{Q}\n\n{A}\n{BAD}")], named("question", "solution"), "'choices'",
           {"columns": {"choices": "input"}}),
    Layout("reflection", [{"instruction": Q, "output": BAD, "reflection": "That is a rock.", "corrected": A}],
           [turn()], {}, "'reflection', 'corrected'",
           {"prompt_field": "instruction", "completion_field": "corrected",
            "ignore_columns": ["output", "reflection"]}),
    Layout("input_output segments", [{"segments": [{"label": False, "text": Q}, {"label": True, "text": A}]}],
           None, {"field": "segments"}, "needs a 'role'"),
    Layout("Argilla's chosen_response", [{"instruction": Q, "chosen_response": A, "rejected_response": BAD,
           "chosen_avg_rating": 4.5}], PAIR, DPO),
    Layout("Nectar's ranked answers", [{"prompt": Q, "answers": [{"answer": A, "rank": 1}]}], None, DPO,
           "objective=dpo reads"),
    # ms-swift
    Layout("messages with a loss flag", [{"messages": retried(loss=False)}], [SECOND_TRY]),
    Layout("messages with loss_scale", [{"messages": [user(), answer(loss_scale=2.0)]}], None,
           refusal="loss_scale is 2.0"),
    Layout("messages with rejected_response", [{"messages": CHAT, "rejected_response": BAD}], PAIR, DPO),
    Layout("query, response and history", [{"query": "Again.", "response": A, "history": [[Q, BAD]]}],
           [SECOND_TRY], named("query", "response")),
    Layout("human and assistant pairs", [{"conversation": [{"human": Q, "assistant": A}]}], None,
           {"field": "conversation"}, "needs a 'role'"),
    Layout("text-to-SQL", [{"id": 1, "domain": "farming", "sql_prompt": Q, "sql_context": PASSAGE, "sql": A}],
           [turn(f"{PASSAGE}\n\n{Q}")], named("sql_prompt", "sql"), "'sql_context'",
           {"columns": {"sql_context": "context"}}),
    Layout("Anthropic's tool blocks", [{"messages": [
        user(), answer([{"type": "tool_use", "id": "t1", "name": "pick", "input": {"tree": 3}}]),
        user([{"type": "tool_result", "tool_use_id": "t1", "content": "pear"}]), answer()]}],
        [chatml(("user", Q), ("learnt", CALL), ("tool", "pear"), ("learnt", A))], CHATML),
    Layout("stack-exchange-paired", [{"qid": 1, "question": Q, "date": "2020/01/01", "response_j": A,
           "response_k": BAD}], PAIR, DPO, "objective=dpo reads",
           {"columns": {"response_j": "chosen", "response_k": "rejected"}}),
    # open-instruct
    Layout("WildChat", [{"conversation_hash": "c1", "turn": 1, "toxic": False, "country": "Peru",
           "hashed_ip": "ab", "header": {"user-agent": "A browser"}, "conversation": [
               user(country="Peru", turn_identifier=7, toxic=False), answer(timestamp="2023-04-09")]}],
           [turn()], {"field": "conversation"}),
    Layout("LIMA's list of strings", [{"conversations": [Q, A], "source": "stackexchange"}], None,
           refusal="needs a 'role'"),
    Layout("HelpSteer 2", [{"prompt": Q, "response": BAD, "helpfulness": 0, "correctness": 0}], None,
           named("prompt", "response"), "'helpfulness', 'correctness'"),
    Layout("UltraFeedback's chosen as the completion", [{"prompt": Q, "chosen": CHAT,
           "rejected": [user(), answer(BAD)]}], [turn()], named("prompt", "chosen")),
    # trl
    Layout("stepwise supervision", [{"prompt": Q, "completions": [A, BAD], "labels": [True, False]}], None,
           named("prompt", "completions"), "'labels'|needs a 'role'"),
    Layout("packed ids with position_ids", [{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}],
           ["5 [[6]]", "7 [[8]]"]),
    Layout("ids with a weight for each token", [{"input_ids": [5, 6, 7], "loss_weights": [0, 0, 1]}], None,
           refusal="'loss_weights'"),
    # Well-known datasets
    Layout("medical-o1's chain of thought", [{"Question": Q, "Complex_CoT": "Think.", "Response": A}],
           [chatml(("user", Q), ("learnt", f"<think>\nThink.\n</think>\n\n{A}"))],
           named("Question", "Response") | CHATML, "'Complex_CoT'",
           {"columns": {"Complex_CoT": "reasoning"}}),
    Layout("R1's reasoning_content", [{"input": Q, "reasoning_content": "Think.", "content": A,
           "repo_name": "a/b"}], [chatml(("user", Q), ("learnt", f"<think>\nThink.\n</think>\n\n{A}"))],
           named("input", "content") | CHATML),
    Layout("MBPP", [{"task_id": 1, "text": Q, "code": A}], [turn()], {}, "'code'", named("text", "code")),
    Layout("SmolTalk 2's custom_instructions", [{"messages": CHAT, "chat_template_kwargs": {
        "custom_instructions": "Be brief.", "python_tools": []}}], None, CHATML, "'custom_instructions'"),
    Layout("Glaive's chat as text", [{"system": "SYSTEM: You may call pick.", "chat": f"USER: {Q}"}], None,
           refusal="there is no field"),
    Layout("torchtune's masked messages", [{"messages": retried(masked=True)}], [SECOND_TRY]),
    Layout("chats that pandas wrote as text", [{"prompt": repr([user()]), "completion": repr([answer()])}],
           [turn()]),
    Layout("tools as JSON text under a template with none", [{"conversations": SHAREGPT,
           "tools": json.dumps([{"name": "pick"}])}], None, refusal="no form for tools"),
]
# fmt: on
