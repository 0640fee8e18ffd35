"""How many tokens a finished model reads at once."""

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.modeling.source import ModelFolder, language_config, rope_settings


def context_length(config: Config, *, is_trained: bool, wanted: int | None = None) -> int:
    """`wanted`, or else the longest that the model has been trained on, by its source or by the run."""
    stated, limit = _positions(config)
    if wanted and limit and wanted > limit:
        raise UsageError(
            f"This model reads at most {limit} tokens here; set eval.max_length={limit} or less."
        )
    if wanted:
        return wanted
    length = stated or config.train.seq_len
    if is_trained:
        length = max(length, config.train.seq_len)
    return min(length, limit or length)


def _positions(config: Config) -> tuple[int | None, int | None]:
    """Those of its pretraining, and the most for which it is exact, where there are such numbers."""
    model = config.model
    if not model.path or model.kind == "custom":
        return None, None
    settings = language_config(ModelFolder(model).config())
    stated = max(0, getattr(settings, "max_position_embeddings", None) or 0)
    ropes, limits = rope_settings(settings).values(), []
    if not ropes:
        limits.append(stated)
    for rope in ropes:  # beyond their range, these two change with the longest row of a batch
        kind = rope.get("rope_type", "default")
        if kind == "longrope":
            limits.append(rope.get("original_max_position_embeddings", stated))
        elif "dynamic" in kind:
            limits.append(stated)
    if model.kind != "hf":  # the built-in decoder has no window
        limits.append(getattr(settings, "sliding_window", None) or 0)
    return stated if model.pretrained else None, min(filter(None, limits), default=None)
