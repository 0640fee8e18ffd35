"""What the name of a column, or of a key in a message, says about it.

The names come from the dataset registries of other trainers and from widely used datasets. A name that is in
no table here is unknown, and the user must say what it means.
"""

import re
from functools import lru_cache

from launcher.data.read.records import plain_name


def _names(text: str) -> frozenset[str]:
    return frozenset(map(plain_name, text.split()))


# The columns that have a meaning with no key, by that meaning.
USUAL_NAMES = {
    "system": ("system", "system_prompt", "system_message"),
    "context": ("context",),
    "input": ("input",),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
    "weight": ("weight", "sample_weight", "loss_weight"),
}
# The keys by which a message says whether it carries the loss.
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training")
MASKED_KEY = "masked"  # says the opposite
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")

_MEANINGFUL = _names(
    "labels attention_mask seq_lengths position_ids name refusal tool_calls function_call tool_call_id "
    + " ".join([*(name for names in USUAL_NAMES.values() for name in names), *WEIGHT_KEYS, *TOKEN_MASKS])
    + f" {MASKED_KEY} prompt"
)

# A name that ends with one of these words describes an example and is no part of it.
_METADATA_ENDINGS = _names("""
    id ids uid uuid guid qid idx index indices key no num hash sha md5 checksum digest fingerprint
    source src origin provenance dataset corpus collection split subset partition shard dump snapshot crawl
    url uri link domain host site path file filename dir ext extension offset line row page repo
    date time timestamp datetime year at created added updated modified published version
    language lang locale script langs country license licence copyright author annotator contributor
    category subcategory categories topic subtopic subject genre tag keyword type kind format style
    difficulty level model generator teacher name meta metadata remark stats attributes signals
    count length len size tokens words chars bytes ratio fraction perplexity ppl prob probability distance
    views votes upvotes likes stars seed temperature moderation toxicity cluster
""")
_METADATA_BEGINNINGS = _names("num n meta metadata")
_METADATA = _names("""
    title info extra_info meta_info skill ability channel turn turns audience seed_data
    warcinfo hexsha used_in_training in_gsm8k_train custom_instruction skip_prompt_formatting
    toxic redacted state hashed_ip header turn_identifier finish_reason usage logprobs annotations
    cache_control signature markdown gen_input_configs input_quality
    llama_guard_2 instruct_reward expected_answer ground_truth constraints special_tokens_mask offset_mapping
""")
_SCORES = _names("score scores rating ratings rank quality")
_VERDICTS = _names("label labels kto reward rewards correct correctness weight weights mask loss preference")
# Together these name a demand on the answer, as target_language does.
_OF_ANSWER, _DEMANDS = _names("target tgt output response answer"), _names("language lang style format level")
_SIDES = _names("chosen rejected")
_MEDIA = _names("image images img imgs picture photo video videos audio audios speech wav pixel")
# Beside a `text` column, these show that the text is only a part of the example.
_PARTS = _names("""
    prompt instruction question query problem input context passage system history messages
    completion response answer answers output target solution summary code translation chosen rejected
    image images audio video
""")


@lru_cache(maxsize=4096)
def is_metadata(name: str, of_pair: bool = False) -> bool:
    """Return True if the name is known not to bear on training. `of_pair`: the row is a preference pair."""
    words = _words(name)
    if plain_name(name) in _METADATA or not words or words[0] == "unnamed":  # pandas' index
        return True
    if is_media(name):
        return False
    has_side = bool(_SIDES & set(words))
    words = [word for word in words if word not in _SIDES]
    # The columns of a pair themselves say which answer is the better one.
    if words and (of_pair or has_side) and words[-1] in _SCORES | {"margin"}:
        return True
    if has_side and words in (["reward"], ["rewards"]):
        return True
    if not words or (_VERDICTS & set(words) and words[-1] != "model"):
        return False
    if words[-1] in _SCORES:  # a bare score may mark a bad answer; language_score is a filter's leftover
        return len(words) > 1
    if words[0] in ("is", "has") or words[-1] in _PARTS or (words[0] in _OF_ANSWER and words[-1] in _DEMANDS):
        return False
    ends_so = {words[-1], words[-1].removesuffix("s")} & _METADATA_ENDINGS
    return bool(ends_so) or (len(words) > 1 and words[0] in _METADATA_BEGINNINGS)


@lru_cache(maxsize=4096)
def is_media(name: str) -> bool:
    """Return True for a name such as `images`, `audio_path` or `image_url`."""
    words = _words(name)
    if words and words[-1] in ("url", "urls", "path", "paths", "file", "files", "bytes", "values", "base"):
        words = words[:-1]
    return bool(words) and words[-1] in _MEDIA


def is_part_of_example(name: str) -> bool:
    return plain_name(name) in _PARTS


def is_meaningful(name: str) -> bool:
    """Return True if a column or a message key of this name is read with no key, and so changes tokens."""
    return plain_name(name) in _MEANINGFUL


def _words(name: str) -> list[str]:
    """Split `promptID`, `prompt-id` and `prompt_id_2` alike. Digits and signs are left out."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())
