"""`objective=custom`: a user's function of the tokens' scores. docs/extending.md has the contract."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from launcher.batching.batch import MicroBatch, sum_by_slot
from launcher.common.errors import RankError, UsageError
from launcher.config.schema import Config
from launcher.config.targets import check_args, import_callable
from launcher.kernels.loss import Logits
from launcher.objectives.base import Model, Objective, Tokens
from launcher.parallel.device import random_state
from launcher.tracking.metrics import Metrics, check_name

_SELF_TEST_TOKENS = 12  # in documents of 4


class CustomObjective(Objective):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        target, args = self.config.target, self.config.args
        function = import_callable("objective.target", target)
        check_args("objective.args", function, 1, args)
        self.function, self.name = partial(function, **args), f"objective.target={target}"

    def attach(self, model: Model) -> None:
        self.check(model.mesh.device, cuts_documents=model.mesh.shape.cp > 1)

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        counts, own = batch.counts, {}
        if torch.is_grad_enabled():
            scores = logits.scores()
        else:
            scores, own["accuracy"] = logits.scores_and_hits()
        places = batch.labels, batch.layout.positions.flatten()[batch.labelled], batch.documents
        tokens = Tokens(
            *scores, *places, counts.labelled, counts.documents, batch.document_sum, batch.columns
        )
        try:
            entries = self.entries(tokens)
        except UsageError as error:  # the trial passed, so it depends on this rank's tokens
            raise RankError(str(error)) from None
        for name, values in {"cross_entropy": -scores.logprob, **own, **entries}.items():
            metrics.add_mean(name, values)
        return factor * entries["loss"].sum()

    def plain_loss(self, tokens: Tokens) -> Tensor:
        return self.entries(tokens)["loss"].sum()

    def entries(self, tokens: Tokens) -> Mapping[str, Tensor]:
        """Return what the user's function gives for these tokens, by name, after checking its form."""
        entries = self.function(replace(tokens, columns=_Columns(tokens.columns)))
        if isinstance(entries, Tensor):
            entries = {"loss": entries}
        if not isinstance(entries, Mapping) or "loss" not in entries:
            raise UsageError(f'{self.name} returns no loss; return {{"loss": one value for each token}}.')
        for name, values in entries.items():
            if name != "loss":
                check_name(name, self.name)
            if getattr(values, "shape", None) != tokens.logprob.shape:
                raise UsageError(
                    f"{self.name} returns a {name!r} that is not one value for each token; leave the mean "
                    "to the trainer, which takes it over the global batch."
                )
        if tokens.logprob.requires_grad and not entries["loss"].requires_grad:
            raise UsageError(f"The loss of {self.name} has no gradient; compute it from tokens.logprob.")
        return entries

    def check(self, device: torch.device, *, cuts_documents: bool) -> None:
        """Refuse a function whose values depend on how the tokens are shared among ranks.

        It is called on made-up tokens, once together and once in two parts.
        """
        before, summed = random_state(device), []

        def entries_of(part: slice) -> Mapping[str, Tensor]:
            def document_sum(values: Tensor) -> Tensor:
                summed.append(values)
                return sum_by_slot(values, documents, _SELF_TEST_TOKENS, None)[documents].float()

            index = torch.arange(_SELF_TEST_TOKENS, device=device)[part]
            documents, positions = index // 4, index % 4
            scores = (-0.3 - index * 0.37 % 2.1).requires_grad_(), (1 + index * 0.53 % 1.7).requires_grad_()
            sizes = _SELF_TEST_TOKENS, _SELF_TEST_TOKENS // 4
            columns = dict.fromkeys(self.config.columns, torch.ones(len(index), device=device))
            return self.entries(
                Tokens(*scores, index % 5, positions, documents, *sizes, document_sum, columns)
            )

        together = entries_of(slice(None))
        if not torch.equal(before, random_state(device)):
            return  # like dropout, it is not the same twice
        cut = 6 if cuts_documents and not summed else 4
        parts = entries_of(slice(cut)), entries_of(slice(cut, None))
        for name, values in together.items():
            joined = torch.cat([part.get(name, values[:0]) for part in parts]).float()
            if joined.shape != values.shape or not joined.allclose(values.float(), 1e-4, 1e-6, True):
                raise UsageError(
                    f"The {name!r} of {self.name} depends on which tokens it is given together, and so on "
                    "the mesh. Compute each token's value from that token, tokens.document_sum(values), "
                    "tokens.batch_tokens and tokens.batch_documents."
                )


class _Columns(dict[str, Tensor]):
    """The data's columns, with a helpful error for one that `objective.columns` does not list."""

    def __missing__(self, name: str) -> Tensor:
        listed = ",".join([*self, name])
        raise UsageError(f"The objective reads the column {name!r}; add 'objective.columns=[{listed}]'.")
