"""Sampling text from a run, in one process or with the weights sharded over many."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from launcher.checkpoint.changes import check_same_model
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import start_weights
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config, FsdpConfig
from launcher.data.encode.tokenizer import open_tokenizer
from launcher.errors import UsageError
from launcher.modeling.catalog import build_spec
from launcher.modeling.spec import ModelSpec, allocate
from launcher.parallel import fsdp
from launcher.parallel.attention.kernels import Tiled, soft_cap
from launcher.parallel.context import Layout
from launcher.parallel.device import choose_device
from launcher.parallel.mesh import Mesh
from launcher.parallel.plan import find
from launcher.parallel.scan import Kernel
from launcher.parallel.world import World
from launcher.progress import tick, working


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
    config: Config,
    prompt: str,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    seed: int = 0,
    world: World | None = None,
) -> str:
    """What the run or checkpoint at `config.resume` writes after `prompt`. Temperature 0 is greedy.

    Collective over `world`.
    """
    checkpoint = find_checkpoint(config.resume, world)
    check_same_model(checkpoint, config)
    with working():
        tokenizer = open_tokenizer(config)
        spec = build_spec(checkpoint.as_begun(config), checkpoint.vocab_size)
    predictor = _load(spec, checkpoint, config, world)

    encode = tokenizer.encode_chat_prompt if checkpoint.chat else tokenizer.encode_prompt
    tokens = encode(prompt) or list(tokenizer.stop_ids)[:1]
    if not tokens or max(tokens) >= checkpoint.vocab_size:
        raise UsageError(
            "The prompt is empty or has tokens that the model lacks; set data.tokenizer to its own."
        )
    written: list[int] = []
    generator = torch.Generator().manual_seed(seed)
    while len(written) < max_tokens:
        logits = predictor.next_logits(tokens + written)[: tokenizer.vocab_size].cpu()
        if temperature:
            logits = logits / temperature - torch.empty_like(logits).exponential_(generator=generator).log()
        token = int(logits.argmax())
        if world:  # ranks that round differently must still write one text
            token = world.highest(token)
        tick()
        if token in tokenizer.stop_ids:
            break
        written.append(token)
    return tokenizer.decode(written)


def _load(spec: ModelSpec, checkpoint: Checkpoint, config: Config, world: World | None) -> "Predictor":
    """In fp32. Every rank computes the same tokens, and holds a share of the weights."""
    device = world.device if world else choose_device(config.run.device)
    predictor, mesh, holder = Predictor(spec, config.train.seq_len, device), None, device
    size = sum(parameter.numel() for parameter in spec.network.parameters())
    if world and (world.size > 1 or config.offload.parameters):
        mesh, config = Mesh(MeshShape(shard=world.size), world), replace(config, fsdp=FsdpConfig())
        policy = fsdp.ReshardPolicy.choose(config, mesh.shape, size, fsdp.device_memory(world))
        fsdp.apply_fsdp(predictor, spec.network, spec.plan, mesh, config, torch.float32, policy)
        if config.offload.parameters:
            holder = torch.device("cpu")
    elif 4 * size > (memory := fsdp.own_memory(device, per_node=1)):
        raise UsageError(
            f"The model takes {4 * size / 2**30:.0f} GiB, and one device has {memory / 2**30:.0f}; spread it "
            "with `python -m launcher generate ... run.nproc=N`, or keep it on the host with offload=cpu."
        )
    allocate(spec.network, holder)
    start_weights(dict(spec.network.named_parameters()), spec, checkpoint, mesh=mesh)
    for module in spec.network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return predictor.eval()


class Predictor(nn.Module):
    def __init__(self, spec: ModelSpec, context: int, device: torch.device) -> None:
        super().__init__()
        self.spec, self.network, self.context, self.device = spec, spec.network, context, device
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
        return self(torch.tensor([fresh], device=self.device), layout)

    def forward(self, inputs: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        output = spec.forward(spec.network, inputs, layout)[0, -1]
        if (head := find(spec.network, spec.plan.head)) is not None:
            output = head(output)
        return soft_cap(output.float() * spec.logit_scale, spec.logit_softcap)
