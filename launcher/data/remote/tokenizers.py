"""A tokenizer from the hub, for which one process of a node asks."""

from contextlib import suppress
from functools import partial
from typing import Any

from launcher.data.cache import Cache, digest
from launcher.data.remote.repository import TOKENIZER_FILES, Repository, in_turn

# In an outage transformers takes these for absent, and gives another tokenizer with no error.
_OPTIONAL = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
# AutoProcessor and `generate` take a chat template and stop tokens from these.
_OF_THE_MODEL = (
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "generation_config.json",
)


def load_from_hub(name: str, revision: str | None, cache: Cache) -> Any:
    """transformers lists the repository at every load, so later ones are local if that gives the same."""
    from huggingface_hub import is_offline_mode
    from transformers import AutoTokenizer

    load = partial(AutoTokenizer.from_pretrained, name, trust_remote_code=False)
    if is_offline_mode():
        return load(revision=revision)
    repository = Repository(name, "data.tokenizer", *TOKENIZER_FILES, revision=revision)
    fetched = []

    def fetch() -> str:
        for file in (*TOKENIZER_FILES, *_OPTIONAL, *_OF_THE_MODEL):
            repository.file(file)
        try:
            fetched.append(in_turn(name, partial(load, revision=repository.commit)))
        except OSError as error:  # transformers' word for any fault, and the cache's for a bad disk
            raise ValueError(str(error)) from None
        return _fingerprint(fetched[0])

    expected = cache.value("hub-tokenizers", [name, repository.commit, _OF_THE_MODEL], fetch)
    if not fetched:
        with suppress(Exception):  # the hub's cache has lost a file, for which each parser has its own
            if _fingerprint(local := load(revision=repository.commit, local_files_only=True)) == expected:
                return local
        fetch()
    return fetched[0]


def _fingerprint(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return digest(backend and backend.to_str(), tokenizer.chat_template, tokenizer.eos_token_id)
