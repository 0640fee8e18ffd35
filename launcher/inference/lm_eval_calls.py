"""Loading lm-eval's tasks and running them, so that the process is left as it was."""

import math
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.common.progress import working
from launcher.config.evaluation import EvalConfig, is_task_file
from launcher.config.parse import closest
from launcher.inference.harness import Harness, generation_settings
from launcher.storage.results import TaskScore

_RESAMPLES = 1000  # for a standard error with no closed form, which they give to about 2%
_ELSEWHERE = "Export the run, and give the folder to lm_eval's own command"


class ModelFailure(BaseException):
    """Carries a failure of the model past what blames the task. Its cause is the real one."""


class Tasks:
    """Those of `eval.tasks`, with their data fetched."""

    def __init__(self, config: EvalConfig, max_length: int) -> None:
        self.config = config
        with _contained(config):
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

    def score(self, model: Harness) -> list[TaskScore]:
        with _contained(self.config):
            found = evaluate(
                lm=model,
                task_dict=self.loaded,
                limit=self.config.limit,
                apply_chat_template=self.config.chat,
                fewshot_as_multiturn=True,
                bootstrap_iters=_RESAMPLES,
                log_samples=False,
            )
        return list(_scores(found))


def _manager(tasks: list[str]) -> TaskManager:
    """Listing lm-eval's own tasks takes seconds, and a file that is no group needs none of them."""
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
            cure = "`lm_eval ls tasks` lists them, and a file of your own ends in .yaml."
            if guess := closest(name, manager.all_tasks):
                cure = f"did you mean {guess[0]}?"
            raise UsageError(f"lm-eval has no task {name}; {cure}")
    return manager


@contextmanager
def _contained(config: EvalConfig) -> Iterator[None]:
    """A task draws from the global generators, prints, and raises whatever its author or data set does."""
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


def _finite(value: object) -> float | None:
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return None
