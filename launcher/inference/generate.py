"""Sampling text from a run, in one process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.weights import start_weights
from launcher.config.schema import Config
from launcher.data.encode.tokenizer import open_tokenizer
from launcher.errors import UsageError
from launcher.modeling.catalog import build_spec
from launcher.modeling.spec import ModelSpec, allocate
from launcher.parallel.attention.kernels import Tiled, soft_cap
from launcher.parallel.context import Layout
from launcher.parallel.device import choose_device
from launcher.parallel.plan import find
from launcher.parallel.scan import Kernel


@dataclass(frozen=True)
class _KvCached(Layout):
    """Keeps each layer's keys and values, telling the layers apart by the order of their calls."""

    kv_cache: dict[int, list[Tensor]] = field(default_factory=dict)
    calls: count = field(default_factory=count)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        k, v = self._with_earlier([k, v])
        length = k.shape[1]
        if length == q.shape[1]:
            return super().attend(q, k, v, **options)
        reach = min(options.get("window") or length, (length - 1) % (options.get("chunk") or length) + 1)
        # For one query, plain products are a handful of launches, and need no compiling for each length.
        kernel = Tiled(options.get("scale") or q.shape[-1] ** -0.5, None, options.get("softcap"))
        out, lse = kernel.forward(q[0].contiguous(), k[0, -reach:], v[0, -reach:], reach)
        if (sinks := options.get("sinks")) is not None:
            out *= torch.sigmoid(lse - sinks).unsqueeze(-1)
        return out[None].contiguous()

    def scan(
        self, kernel: Kernel, sequences: Sequence[Tensor], weights: Sequence[Tensor | None] = (), **_: Any
    ) -> Tensor:
        """A kernel does not give its state, so it reads its earlier inputs again."""
        return kernel(*self._with_earlier(sequences), *weights)[:, -self.positions.shape[1] :]

    def _with_earlier(self, fresh: Sequence[Tensor]) -> list[Tensor]:
        layer = next(self.calls)
        if layer in self.kv_cache:
            fresh = [torch.cat(pair, dim=1) for pair in zip(self.kv_cache[layer], fresh, strict=True)]
        self.kv_cache[layer] = list(fresh)
        return self.kv_cache[layer]


def generate_from_run(
    config: Config, prompt: str, *, max_tokens: int = 200, temperature: float = 0.8, seed: int = 0
) -> str:
    """What the run or checkpoint at `config.resume` writes after `prompt`. Temperature 0 is greedy."""
    checkpoint = find_checkpoint(config.resume)
    check_same_model(checkpoint, config)
    tokenizer = open_tokenizer(config)
    spec = build_spec(checkpoint.as_begun(config), checkpoint.vocab_size)
    device = choose_device(config.run.device)
    allocate(spec.network, device)
    start_weights(dict(spec.network.named_parameters()), spec, checkpoint)
    spec.network.to(device).eval()

    encode = tokenizer.encode_chat_prompt if checkpoint.chat else tokenizer.encode_prompt
    tokens = encode(prompt) or list(tokenizer.stop_ids)[:1]
    if not tokens or max(tokens) >= checkpoint.vocab_size:
        raise UsageError(
            "The prompt is empty or has tokens that the model lacks; set data.tokenizer to its own."
        )
    written: list[int] = []
    generator = torch.Generator().manual_seed(seed)
    predictor = Predictor(spec, config.train.seq_len, device)
    while len(written) < max_tokens:
        logits = predictor.next_logits(tokens + written)[: tokenizer.vocab_size].cpu()
        if temperature:
            logits = logits / temperature - torch.empty_like(logits).exponential_(generator=generator).log()
        if (token := int(logits.argmax())) in tokenizer.stop_ids:
            break
        written.append(token)
    return tokenizer.decode(written)


class Predictor:
    def __init__(self, spec: ModelSpec, context: int, device: torch.device) -> None:
        self.spec, self.context, self.device = spec, context, device
        self.kv_cache: dict[int, list[Tensor]] = {}
        self.held = 0  # the tokens in `kv_cache`

    @torch.no_grad()
    def next_logits(self, tokens: list[int]) -> Tensor:
        """Each call's tokens are those of the call before, and one more."""
        spec = self.spec
        if self.kv_cache and self.held < self.context and not spec.own_mixing:
            fresh = tokens[-1:]
        else:
            keep = self.context
            if self.held and len(tokens) > keep:  # past the trained length, begin again with the latter half
                keep = max(1, keep // 2)
            fresh, self.kv_cache, self.held = tokens[-keep:], {}, 0
        positions = torch.arange(self.held, self.held + len(fresh), device=self.device)[None]
        layout = _KvCached(positions, (positions == 0).cpu(), kv_cache=self.kv_cache)
        self.held += len(fresh)

        inputs = torch.tensor([fresh], device=self.device)
        output = spec.forward(spec.network, inputs, layout)[0, -1]
        if (head := find(spec.network, spec.plan.head)) is not None:
            output = head(output)
        return soft_cap(output.float() * spec.logit_scale, spec.logit_softcap)
