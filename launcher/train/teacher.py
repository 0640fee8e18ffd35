"""Opening the model at `teacher.path`, and checking that it can teach this student."""

from dataclasses import replace
from functools import partial

from launcher.checkpoint.changes import check_same_source
from launcher.checkpoint.components import load_buffers
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.common.progress import working
from launcher.config.data import DataConfig
from launcher.config.hydra.run_or_model import model_path
from launcher.config.keys import imports_code
from launcher.config.model import LoraConfig, ModelConfig, MoeConfig, TeacherConfig
from launcher.config.parse import parse_section
from launcher.config.rollout import RolloutConfig
from launcher.config.schema import Config, OffloadConfig, RecomputeConfig
from launcher.config.step import ObjectiveConfig, OptimConfig
from launcher.config.stored import read_inherited
from launcher.data.tokenize.tokenizer import open_tokenizer, tokenizer_name
from launcher.modeling.build import Build, build_spec, stated_vocab_size, with_model_settings
from launcher.modeling.quantized import with_quantized
from launcher.modeling.spec import ModelSpec, stored_buffers
from launcher.objectives.teacher import Teacher, about_teacher
from launcher.parallel.world import World
from launcher.storage.secrets import restored
from launcher.train.init_from import SourceModel
from launcher.train.vocabulary import first_different_token

_TOKENIZER_KEYS = ("tokenizer", "chat_template", "template_args", "eos_token", "special_tokens")


def open_teacher(
    config: Config, world: World | None = None, build: Build = build_spec, *, shapes_only: bool = False
) -> Teacher | None:
    """Return the config's teacher, if it has one. Its weights are not read yet. Collective.

    With `shapes_only` they never will be, so a published model's are not fetched.
    """
    keys, checkpoint = config.teacher, None
    if not keys.path:
        return None
    with working(), about_teacher(keys.path):
        path = world.run_on_rank0(partial(model_path, keys.path)) if world else model_path(keys.path)
        if path:
            model = ModelConfig("hf", path, revision=keys.revision, pins=config.model.pins)
            model = replace(model, trust_remote_code=keys.trust_remote_code, pretrained=not shapes_only)
            own = with_model_settings(_as_frozen(config, model, DataConfig()), world)
        else:
            checkpoint = find_checkpoint(keys.path, world)
            read = partial(_config_of_run, config, checkpoint)
            own = world.run_and_sync_errors(read) if world else read()
        finish = partial(_build, config, own, checkpoint, build)
        return world.run_and_sync_errors(finish) if world else finish()


def _as_frozen(student: Config, model: ModelConfig, data: DataConfig) -> Config:
    """Return the config of a model that only runs forward, on the student's batches and mesh."""
    packing, cache_dir = student.data.packing, student.data.cache_dir
    return replace(
        student,
        model=model,
        data=replace(data, packing=packing, cache_dir=cache_dir),
        train=replace(student.train, freeze=[], init_from=None),
        precision=replace(student.precision, fp8=False),
        offload=OffloadConfig(parameters=student.teacher.offload),
        # A class that fsdp.wrap names would be the student's.
        fsdp=replace(student.fsdp, wrap="block", shard_dim="first"),
        lora=LoraConfig(),
        moe=MoeConfig("none"),
        optim=OptimConfig(),
        objective=ObjectiveConfig(),
        rollout=RolloutConfig(),
        teacher=TeacherConfig(),
        recompute=RecomputeConfig(),
    )


def _config_of_run(student: Config, checkpoint: Checkpoint) -> Config:
    if student.teacher.revision:
        raise UsageError("It is a run, and teacher.revision is for a hub name; name a checkpoint instead.")
    stored = restored(read_inherited(str(checkpoint.path)))
    for key in ("target", "trust_remote_code"):
        value = stored["model"].get(key)
        if imports_code(f"model.{key}", value) and not student.teacher.trust_remote_code:
            raise UsageError(
                f"Its config has model.{key}={value}, which imports code from outside meshlaunch. "
                "If you trust it, add teacher.trust_remote_code=true."
            )
    tokenizer = {key: stored["data"][key] for key in _TOKENIZER_KEYS if key in stored["data"]}
    model = parse_section(ModelConfig, stored["model"], "model.")
    return _as_frozen(student, model, parse_section(DataConfig, tokenizer, "data."))


def _build(student: Config, config: Config, checkpoint: Checkpoint | None, build: Build) -> Teacher:
    if checkpoint:
        vocab_size, spec = checkpoint.vocab_size, _spec_of_run(config, checkpoint, build)
    else:
        vocab_size = stated_vocab_size(config) or 0
        spec = build(config, vocab_size)
    shared_ids = _shared_ids(student, config, vocab_size)
    names = frozenset(name for name, _ in spec.network.requires_grad_(False).named_parameters())
    spec = replace(spec, lora_base=names, hash_unsaved=spec.hasher(), drawn=(), branches=False)
    if student.teacher.quantize:
        spec = with_quantized(spec, "teacher.quantize")
    return Teacher(str(checkpoint.path if checkpoint else student.teacher.path), spec, config, shared_ids)


def _spec_of_run(config: Config, checkpoint: Checkpoint, build: Build) -> ModelSpec:
    """Return the model that an export of the checkpoint would be, with any adapters merged."""
    source = SourceModel(config, checkpoint)
    check_same_source(checkpoint, source.spec.identity)
    if source.lora.rank and source.ends_tie():
        config = replace(config, model=replace(config.model, untie_head=True))
    spec = build(config, checkpoint.vocab_size)
    load_buffers(stored_buffers(spec.network), source.reader)
    return replace(spec, weights=source.weights_for(spec))


def _shared_ids(student: Config, teacher: Config, vocab_size: int) -> int:
    """Return how many of the teacher's token ids the student may share. Refuse ids that differ in meaning."""
    own, other = open_tokenizer(student), open_tokenizer(teacher)
    fix = "Choose a teacher with the student's tokenizer"
    if not (student.model.path and student.model.pretrained) and teacher.model.path:
        fix = f"Set data.tokenizer={tokenizer_name(teacher)}"
    token = first_different_token(own, other, min(own.vocab_size, other.vocab_size))
    if token is not None:
        raise UsageError(
            f"The token id {token} is {other.decode([token])!r} in its tokenizer, and "
            f"{own.decode([token])!r} in the student's. {fix}."
        )
    known = min(other.vocab_size, vocab_size)
    # A tokenizer may have tokens that neither model has a row for.
    needed = (
        own.vocab_size if own.added_ids else min(own.vocab_size, stated_vocab_size(student) or own.vocab_size)
    )
    if needed > known:
        raise UsageError(
            f"It lacks the student's token {own.decode([known])!r}, and so could not read it. {fix}, or add "
            "no tokens to the student."
        )
    # The student must not learn to predict tokens that it cannot spell.
    return vocab_size if own.vocab_size == other.vocab_size else own.vocab_size
