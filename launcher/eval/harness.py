"""Loading lm-eval's tasks, and running them on a model. Imported lazily, since lm-eval is optional."""

import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.common.messages import counted
from launcher.common.progress import working
from launcher.config.commands import EvalConfig, is_task_file
from launcher.config.parse import closest
from launcher.config.schema import Config
from launcher.data.chat.template import ChatTemplate, Refused
from launcher.generation.predictor import Pair
from launcher.generation.sampling import Request, Sampling
from launcher.storage.results import Answer, TaskScore

log = logging.getLogger(__name__)

_RESAMPLES = 1000  # for a standard error with no closed form, which they give to about 2%
_ELSEWHERE = "Export the run, and give the folder to lm_eval's own command"
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_p": 1, "top_k": 0, "min_p": 0}
_ONLY_FOR_SAMPLING = ("top_p", "top_k", "min_p")
_LONGER = "Raise eval.max_length, if the model can read more"


class ModelFailure(BaseException):
    """Wraps an error of the model, so that it passes the handlers that would blame the task."""


class Tasks:
    """The lm-eval tasks that `eval.tasks` names, loaded and with their data fetched."""

    def __init__(self, config: EvalConfig, max_length: int) -> None:
        self.config = config
        with _isolated(config):
            self.loaded = _manager(config.tasks).load(list(config.tasks))
        for name, task in self.loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UsageError(f"The task {name} would run the code that the model writes. {_ELSEWHERE}.")
            if getattr(task, "MULTIMODAL", False):
                raise UsageError(f"The task {name} has more than text. {_ELSEWHERE}.")
            if task.OUTPUT_TYPE == "generate_until":
                generation_settings(name, task.config.generation_kwargs or {}, max_length)
            # As in lm-eval's own command, a task that states 0 examples keeps that.
            if config.fewshot is not None and task.get_config("num_fewshot") != 0:
                task.set_config("num_fewshot", config.fewshot)
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)

    def score(self, model: "Harness") -> tuple[list[TaskScore], list[Answer]]:
        with _isolated(self.config):
            found = evaluate(
                lm=model,
                task_dict=self.loaded,
                limit=self.config.limit,
                apply_chat_template=self.config.chat,
                fewshot_as_multiturn=True,
                bootstrap_iters=_RESAMPLES,
                log_samples=True,
            )
        return list(_scores(found)), list(_answers(found))


def _manager(tasks: list[str]) -> TaskManager:
    """Return a TaskManager for these tasks. It lists lm-eval's own, which takes seconds, only if needed."""
    files = [Path(task) for task in filter(is_task_file, tasks)]
    for file in files:
        if not file.is_file():
            raise UsageError(f"eval.tasks names {file}, which is not a file; give the path of a task's YAML.")
    groups = [file for file in files if b"group:" in file.read_bytes()]
    names = [task for task in tasks if not is_task_file(task)]
    manager = TaskManager(
        include_path=[file.parent for file in groups], include_defaults=bool(names or groups)
    )
    for name in names:
        if name not in manager.all_tasks:
            fix = "`lm_eval ls tasks` lists them, and a file of your own ends in .yaml."
            guess = closest(name, manager.all_tasks)
            if guess:
                fix = f"did you mean {guess[0]}?"
            raise UsageError(f"lm-eval has no task {name}; {fix}")
    return manager


@contextmanager
def _isolated(config: EvalConfig) -> Iterator[None]:
    """Run lm-eval's code without disturbing the run's random state or stdout, and explain its errors."""
    # lm-eval's forked workers would inherit the run's signal handlers, and then never end.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr), working():
            # As lm-eval's own command does, for the tasks that shuffle their choices.
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            yield
    except ModelFailure as failure:
        raise failure.__cause__ or failure from None
    except LauncherError:
        raise
    except Exception as error:
        raise UsageError(
            f"lm-eval failed on eval.tasks=[{','.join(config.tasks)}]: {first_line(error).rstrip('.')}. "
            "Check the task's YAML, and that its data set and the packages that it imports can be had here."
        ) from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _scores(found: dict[str, Any]) -> Iterator[TaskScore]:
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, comma, filtered = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            yield TaskScore(
                task,
                metric if filtered == "none" else f"{metric}/{filtered}",
                _finite(value),
                _finite(values.get(f"{metric}_stderr,{filtered}")),
                values.get("sample_len"),
                found["n-shot"].get(task),
                found["higher_is_better"].get(task, {}).get(metric),
            )


def _answers(found: dict[str, Any]) -> Iterator[Answer]:
    """Yield what the model answered to each example. For a choice, that is each option's log-probability."""
    for task, samples in found["samples"].items():
        for sample in samples:
            responses = [response for request in sample["resps"] for response in request]
            answer = {"task": task, "doc_id": sample["doc_id"], "filter": sample["filter"]}
            if all(isinstance(response, str) for response in responses):
                answer |= {"prompt": sample["arguments"][0][0], "generated": responses}
                answer["extracted"] = sample["filtered_resps"]
            else:
                logprobs = [
                    response[0] if isinstance(response, tuple | list) else response for response in responses
                ]
                answer |= {"doc": sample["doc"], "logprobs": list(map(_finite, logprobs))}
            scores = {
                name: _finite(sample[name]) for name in sample["metrics"] if isinstance(sample[name], Real)
            }
            yield answer | {"target": sample["target"], "scores": scores}


def _finite(value: object) -> float | None:
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return None


def generation_settings(task: str, stated: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Return a task's `generation_kwargs` with lm-eval's defaults. Refuse those that our sampler lacks."""
    settings = dict(normalize_gen_kwargs(stated))
    for key, value in settings.items():
        is_unused = key in _ONLY_FOR_SAMPLING and not settings["do_sample"]
        is_known = key in ("until", "max_gen_toks", "do_sample", "temperature")
        if not (is_known or is_unused or value is None or value == _NEUTRAL.get(key)):
            raise UsageError(
                f"The task {task} generates with {key}={value}, and eval.tasks decodes greedily or at a "
                f"temperature. {_ELSEWHERE}."
            )
    if settings["max_gen_toks"] >= max_length:
        raise UsageError(
            f"The task {task} writes up to {settings['max_gen_toks']} tokens, which leaves none of "
            f"{max_length} for the question. {_LONGER}."
        )
    return settings


class Harness(TemplateLM):
    """Our model as an lm-eval model. It tokenises and truncates like lm-eval's backend for transformers.

    `tokenizer` is transformers'. `ask` returns a result for each of a list of `Pair`s or `Request`s.
    """

    def __init__(
        self, config: Config, tokenizer: Any, max_length: int, ask: Callable[[list[Any]], list[Any]]
    ) -> None:
        super().__init__()
        self.tokenizer, self.max_length, self.ask = tokenizer, max_length, ask
        self.seed, self.template_args = config.seed, config.data.template_args
        self._has_dropped_system = False

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self.tokenizer.bos_token_id is None:
            return self.eot_token_id
        return self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return self._render(chat_history, add_generation_prompt)
        except (Refused, TemplateError):
            # A task's description becomes a system turn, which lm-eval leaves out if the template has none.
            others = [message for message in chat_history if message["role"] != "system"]
            text = self._render(others, add_generation_prompt)
        if not self._has_dropped_system:
            log.info(
                "The chat template has no system role, so task descriptions are left out, as in lm-eval."
            )
        self._has_dropped_system = True
        return text

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        """Return the text of a chat, up to a new answer or else to the end of its last message's content."""
        if add_generation_prompt:
            return self._template.render(messages, prompt=True)
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self._template.source,
            tokenize=False,
            continue_final_message=True,
            **self.template_args,
        )

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.tokenizer.get_chat_template(), self.template_args)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        owners, pairs = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self.ask(pairs), strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        asked, cut = [], 0
        for number, request in enumerate(requests):
            context, stated = request.args
            settings = generation_settings(str(request.task_name), stated, self.max_length)
            most = settings["max_gen_toks"]
            tokens, room = self.tok_encode(context) or [self.prefix_token_id], self.max_length - most
            cut += len(tokens) > room
            until = tuple(filter(None, settings["until"]))
            temperature = settings.get("temperature", 0)
            sampling = Sampling(most, temperature, stop=until, seed=self.seed)
            asked.append(Request(tokens[-room:], sampling, number))
        self._warn_of_cuts(cut)
        texts = [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in self.ask(asked)]
        return [
            postprocess_generated_text(text, list(request.sampling.stop), None)
            for text, request in zip(texts, asked, strict=True)
        ]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs: list[Pair] = [(context or [self.prefix_token_id], rest) for _, context, rest in requests]
        longest = max(len(rest) for _, rest in pairs)
        if longest > self.max_length:
            raise UsageError(
                f"An answer in eval.tasks has {longest} tokens, and the model reads {self.max_length}. "
                f"{_LONGER}."
            )
        self._warn_of_cuts(sum(len(context) + len(rest) > self.max_length + 1 for context, rest in pairs))
        return self.ask(pairs)

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            questions = counted(count, "question")
            log.warning(
                "The start of %s is cut off, to fit in %d tokens. %s.", questions, self.max_length, _LONGER
            )
