"""Whether our way of calling a transformers model computes that model, tried on a shrunken copy of it.

The copy reads packed documents with their tokens shuffled, so that only the layout knows which follows
which. If its logits equal those of transformers' own eager forward pass on each document alone, then
nothing but the layout mixes tokens, and packing and context parallelism are exact.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.kernels.attention.tiled import soft_cap
from launcher.modeling import hf_forward
from launcher.modeling.hf_forward import ATTENTION, Inexact
from launcher.modeling.hf_scans import scanning_layer
from launcher.modeling.hf_shrink import VOCAB, Construct, agree, small_copy
from launcher.parallel.context import Layout

_DOCUMENTS = (13, 4, 7)


@dataclass(frozen=True)
class _Shuffled:
    """A layout whose column i holds token `order[i]` of the row."""

    whole: Layout
    order: Tensor
    calls: list[None]

    @property
    def positions(self) -> Tensor:
        return self.whole.positions[:, self.order]

    def attend(self, *qkv: Tensor, **options: Any) -> Tensor:
        self.calls.append(None)
        return self.whole.attend(*(x[:, self.order.argsort()] for x in qkv), **options)[:, self.order]

    def scan(self, kernel: Any, sequences: list[Tensor], *weights: Any, **options: Any) -> Tensor:
        self.calls.append(None)
        in_order = [x[:, self.order.argsort()] for x in sequences]
        return self.whole.scan(kernel, in_order, *weights, **options)[:, self.order]


def find_own_mixing(config: Any, construct: Construct) -> str | None:
    """Why the model cannot attend through the layout, if it cannot. Refuses one that cannot run at all."""
    name = f"The {config.model_type} model"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        documents = [torch.randint(3, VOCAB, (1, length)) for length in _DOCUMENTS]
        try:
            model, expected = small_copy(config, construct, documents)
            padded = torch.cat([documents[0], torch.zeros_like(documents[1])], dim=1)
            hidden = hf_forward.hidden_states_by_own_attention(model, padded, Layout.whole(padded))
            alone, own = _logits(model, hidden), model(padded, use_cache=False).logits
        except Exception as error:  # any of hundreds of architectures, in sizes that it never saw
            reason = " ".join(str(error).split())[:200]
            raise UsageError(f"{name} is not supported: a small copy of it fails with `{reason}`.") from None
        if not agree(alone, own):
            raise UsageError(f"{name} is not supported: it treats its logits in a way that the loss lacks.")
        if not agree(own[:, : _DOCUMENTS[0]], expected[:, : _DOCUMENTS[0]]):
            raise UsageError(f"{name} is not supported: its tokens see later ones.")
        try:
            _check_packed(model, construct, torch.cat(documents, dim=1), expected)
        except Inexact as error:
            return f"{name} {error}{_cure(error, config)}"
        except Exception:
            return f"{name} does not work through transformers' attention interface"
    return None


def _check_packed(eager: Any, construct: Construct, tokens: Tensor, expected: Tensor) -> None:
    kinds = set(getattr(eager.config, "layer_types", None) or ())
    # Another type, such as sparse attention, could be like one of these on documents as short as the probe's.
    attending = {"full_attention", "sliding_attention", "chunked_attention"}
    if others := kinds - attending - {"linear_attention", "conv", "hybrid", "mlp", "moe"}:
        raise Inexact(f"has layers of the type {min(others)}")
    model = construct(copy.deepcopy(eager.config), ATTENTION).eval()
    model.load_state_dict(eager.state_dict())
    hf_forward.route_through_layout(model)
    positions = torch.cat([torch.arange(length) for length in _DOCUMENTS])[None]
    layout: Any = _Shuffled(Layout.whole(positions), torch.randperm(tokens.shape[1]), [])
    found = _logits(model, hf_forward.hidden_states(model, tokens[:, layout.order], layout))
    if not layout.calls:
        raise Inexact("does not attend through transformers' attention interface")
    if not agree(found, expected[:, layout.order]):
        raise Inexact("mixes or places tokens by more than causal attention, known scans and position ids")
    hf_forward.hidden_states(model.train(), tokens[:, layout.order], layout)  # dropout shows only now
    if (layer := scanning_layer(model)) and _leaks(model, tokens[:, layout.order], layout):
        raise Inexact(f"carries a state from one document to the next in its {layer} layers")


def _leaks(model: Any, tokens: Tensor, layout: Any) -> bool:
    """A state that decays quickly hides below any tolerance. A NaN in the first document does not decay."""
    is_first = layout.order < _DOCUMENTS[0]

    def spoil(module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
        return embedded.masked_fill(is_first[:, None], torch.nan)

    with model.get_input_embeddings().register_forward_hook(spoil):
        return bool(hf_forward.hidden_states(model, tokens, layout)[:, ~is_first].isnan().any())


def _logits(model: Any, hidden: Tensor) -> Tensor:
    scale, cap = hf_forward.logit_treatment(model.config)
    return soft_cap(model.get_output_embeddings()(hidden) * scale, cap)


def _cure(error: Inexact, config: Any) -> str:
    keys = [key for key, value in vars(config).items() if re.search("att.*drop", key) and value]
    if keys and "dropout" in str(error):
        return f" (model.overrides.{keys[0]}=0.0 turns it off)"
    return ""
