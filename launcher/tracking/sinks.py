"""Where rows of metrics go, besides the console."""

import json
import uuid
from dataclasses import asdict
from typing import Any, Protocol

from launcher.config.schema import Config
from launcher.storage.rundir import RunDirectory, write_atomically

Row = dict[str, Any]

# The trainer's own fields in a row. Any other is a metric of the objective, the model or a callback.
FIELDS = (
    *("step", "loss", "grad_norm", "lr", "batch_id", "tokens", "skipped", "loss_scale"),
    *("tokens_per_s", "mfu", "peak_memory_bytes", "eval_loss", "eval_tokens"),
)


class Sink(Protocol):
    def write(self, row: Row) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, directory: RunDirectory) -> None:
        self.file = directory.metrics_file.open("ab", buffering=0)

    def write(self, row: Row) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")

    def close(self) -> None:
        self.file.close()


class Wandb:
    def __init__(self, config: Config, directory: RunDirectory, first_step: int) -> None:
        import wandb

        id_file = directory.path / "wandb_id"
        if not id_file.exists():
            write_atomically(id_file, uuid.uuid4().hex[:12])
        self.run = wandb.init(
            project=config.logger.project,
            entity=config.logger.entity,
            group=config.logger.group,
            name=directory.path.resolve().name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=directory.path,
            config=asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        # wandb drops a row whose own step goes backwards, as after a resume; ours is a metric instead.
        self.run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self.run.log({key: value for key, value in row.items() if value is not None})

    def close(self) -> None:
        self.run.finish()


class TensorBoard:
    def __init__(self, config: Config, directory: RunDirectory, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(directory.path / "tensorboard", purge_step=first_step + 1, flush_secs=10)

    def write(self, row: Row) -> None:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float):
                self.writer.add_scalar(key, value, row["step"])

    def close(self) -> None:
        self.writer.close()
