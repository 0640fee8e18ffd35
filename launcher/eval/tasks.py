"""Scoring a model on `eval.tasks`. lm-eval runs on rank 0, and all ranks answer its requests."""

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import LauncherError, UsageError
from launcher.common.progress import working
from launcher.config.schema import Config
from launcher.data.tokenize.tokenizer import Tokenizer, open_tokenizer, tokenizer_name
from launcher.exporting.tokenizer_files import load_generic, tokenizer_of_run
from launcher.generation.model import context_length
from launcher.generation.predictor import Predictor, load_predictor
from launcher.generation.sampling import Request, Sampler
from launcher.modeling.build import build_spec
from launcher.parallel.world import World
from launcher.storage.results import Answer, TaskRecord, TaskScore

if TYPE_CHECKING:
    from launcher.eval.harness import Tasks


class Scored(NamedTuple):
    record: TaskRecord
    answers: list[Answer]


def load_tasks(config: Config) -> "Tasks":
    """Load `eval.tasks`, and refuse whatever can be known to fail before there is a model."""
    if not (find_spec("lm_eval") and find_spec("transformers")):
        raise UsageError("eval.tasks needs lm-eval and transformers; run `pip install lm-eval transformers`.")
    with working():
        from launcher.eval.harness import Tasks

    if config.eval.chat and tokenizer_name(config) != "bytes" and not open_tokenizer(config).is_chat:
        raise UsageError(
            f"eval.chat=true needs a chat template, and {tokenizer_name(config)} has none; leave it out."
        )
    return Tasks(config.eval, context_length(config, is_trained=True, wanted=config.eval.max_length))


def task_settings(config: Config) -> dict[str, Any]:
    """Return the `eval` keys that the scores depend on."""
    return {key: getattr(config.eval, key) for key in ("tasks", "limit", "fewshot", "chat", "max_length")}


def score_tasks(
    config: Config,
    checkpoint: Checkpoint | None,
    vocab_size: int,
    world: World,
    by: Literal["eval", "training"] = "eval",
    before_pass: Callable[[], None] = lambda: None,
) -> Scored:
    """Score the checkpoint on `eval.tasks`, or the model's initial weights if there is none. Collective."""
    gc.collect()  # the memory of a model that has just trained
    tasks = world.run_and_sync_errors(lambda: load_tasks(config) if world.is_main else None)
    with working():
        tokenizer = world.run_and_sync_errors(partial(tokenizer_for_tasks, config, checkpoint))
        spec = world.run_and_sync_errors(partial(build_spec, config, vocab_size))
        context = context_length(config, is_trained=checkpoint is not None, wanted=config.eval.max_length)
    predictor = load_predictor(spec, checkpoint, config, context, world)
    predictor.before_pass = before_pass
    step = checkpoint.progress.step if checkpoint else 0
    return score_predictor(config, tasks, predictor, tokenizer, vocab_size, step, by)


def score_predictor(
    config: Config,
    tasks: "Tasks | None",
    predictor: Predictor,
    tokenizer: Tokenizer,
    vocab_size: int,
    step: int,
    by: Literal["eval", "training"],
) -> Scored:
    """Score a model that is ready to predict. Only rank 0 has the `tasks`, and gets the answers.
    Collective."""
    world, answers = predictor.world, list[Answer]()
    assert world
    with working():
        theirs = world.run_and_sync_errors(partial(_as_exported, tokenizer))
    sampler = Sampler(predictor, tokenizer.vocab_size, tokenizer.stop_ids, tokenizer.decode)
    server = _Server(sampler, config, world)

    def lead() -> list[TaskScore]:
        from launcher.eval.harness import Harness

        assert tasks
        scores, answers[:] = tasks.score(
            Harness(config, theirs, predictor.context, partial(server.ask, vocab_size))
        )
        return scores

    scores = server.run(lead)
    return Scored(
        TaskRecord(step, time.time(), by, task_settings(config), version("lm_eval"), scores), answers
    )


def tokenizer_for_tasks(config: Config, checkpoint: Checkpoint | None) -> Tokenizer:
    tokenizer = tokenizer_of_run(config, checkpoint) if checkpoint else open_tokenizer(config)
    if tokenizer is None:
        raise UsageError("eval.tasks are texts, and this run was given token ids; set data.tokenizer.")
    if tokenizer.eos_id is None:
        raise UsageError(
            "eval.tasks need an end token, and the tokenizer has none; name it with data.eos_token."
        )
    return tokenizer


def _as_exported(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer as transformers would load it from an export."""
    with tempfile.TemporaryDirectory(prefix="meshlaunch-") as folder:
        tokenizer.save_pretrained(folder)
        return load_generic(Path(folder))


class _Server:
    """Has all ranks answer lm-eval's requests. Rank 0 broadcasts each list of them, and then the outcome."""

    def __init__(self, sampler: Sampler, config: Config, world: World) -> None:
        self.sampler, self.batch, self.world = sampler, config.eval.batch, world
        self.is_answering = False

    def run(self, lead: Callable[[], list[TaskScore]]) -> list[TaskScore]:
        """Call `lead` on rank 0, where it may call `ask`, and return its scores on every rank. Collective."""
        outcome: Any = None
        if self.world.is_main:
            try:
                outcome = _Outcome(lead())
            except LauncherError as error:
                if self.is_answering:  # then the others are not listening
                    raise
                outcome = _Outcome([], error)
        while not isinstance(message := self.world.first(outcome), _Outcome):
            self._answer(message)
        if message.error:
            raise message.error
        return message.scores

    def ask(self, vocab_size: int, questions: list[Any]) -> list[Any]:
        from launcher.eval.harness import ModelFailure

        texts = (item.tokens if isinstance(item, Request) else item[0] + item[1] for item in questions)
        if any(max(tokens) >= vocab_size for tokens in texts):
            raise UsageError("A task has tokens that the model lacks; set data.tokenizer to the model's own.")
        self.is_answering = True
        try:
            answers = self._answer(self.world.first(questions))
        except Exception as error:
            raise ModelFailure from error
        self.is_answering = False
        return answers

    def _answer(self, questions: Any) -> list[Any]:
        if questions and isinstance(questions[0], Request):
            answers = [group[0].token_ids for group in self.sampler.complete(questions, self.batch)]
            return [[token for token in tokens if token not in self.sampler.stop_ids] for tokens in answers]
        predictor = self.sampler.predictor
        return predictor.map(predictor.likelihoods, questions, self.batch, lambda pair: sum(map(len, pair)))


class _Outcome(NamedTuple):
    scores: list[TaskScore]
    error: LauncherError | None = None
