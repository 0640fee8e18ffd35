"""Objectives, optimizers, models and callbacks, as users would write them."""

import torch
from torch import nn

import launcher
from launcher.parallel.mesh import local

TARGET = "tests.extending.user"


def by_document(tokens):
    """Every document weighs the same, and its loss is no sum over its tokens."""
    length = tokens.document_sum(torch.ones_like(tokens.logprob))
    loss = (tokens.document_sum(tokens.logprob) / length).square() / length
    return {
        "loss": loss * tokens.batch_tokens / tokens.batch_documents + 0.01 * tokens.logsumexp**2,
        "position": tokens.positions,
        "even": tokens.labels % 2 == 0,
        "document": tokens.documents,
    }


def centred(tokens):
    return {"loss": (tokens.logprob - tokens.logprob.mean()).square()}


def averaged(tokens):
    return {"loss": -tokens.logprob.mean()}


def own_document_sums(tokens):
    sums = tokens.logprob.new_zeros(10_000).index_add(0, tokens.documents, tokens.logprob)
    return sums[tokens.documents].square()


def misnamed(tokens):
    return {"loss": -tokens.logprob, "lr": tokens.logprob}


def detached(tokens):
    return {"loss": -tokens.logprob.detach()}


class Lamb(torch.optim.Optimizer):
    """It needs whole norms, counts in its groups, and makes nested state at its first step."""

    def __init__(self, params, lr, weight_decay, beta=0.5):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "beta": beta, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                if p not in self.state:
                    self.state[p] = {"moments": [p.grad.clone()], "seen": 0, "odd": torch.tensor(0)}
                state = self.state[p]
                state["seen"] += 1
                state["odd"] += 1
                state["size"] = 0.5 * state.get("size", 0) + p.grad.square().mean(0, keepdim=True)
                update = state["moments"][0].lerp_(p.grad, group["beta"]) / (state["size"].sqrt() + 0.1)
                update = update + group["weight_decay"] * p
                trust = (
                    (p.norm() + 1)
                    / (update.norm() + 1)
                    / (group["steps"] + state["seen"] + state["odd"] // 2)
                )
                p.sub_(group["lr"] * trust * update)


class ByLocalNorm(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            local(p).sub_(0.01 * local(p.grad) / local(p.grad).norm())


class ByGlobalNorm(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p.sub_(0.01 * p.grad / norm)


class LocalState(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            total = self.state[p].setdefault("total", torch.zeros_like(local(p)))
            local(p).sub_(0.01 * total.add_(local(p.grad)))


class RoutedBlock(launcher.DecoderBlock):
    """A gain of its own, a term of the loss, a buffer, and experts that few or no tokens reach."""

    def __init__(self, shape):
        super().__init__(shape)
        self.gain = nn.Parameter(torch.full((shape.dim,), 0.9))
        self.probe = nn.Linear(shape.dim, 2)
        self.rare, self.never = nn.Linear(shape.dim, shape.dim), nn.Linear(shape.dim, shape.dim)
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("constant", torch.tensor(-torch.inf))
        nn.init.constant_(self.mlp.down_proj.weight, 0.01)
        self.self_attn.o_proj.weight.data.fill_(0.02)

    def forward(self, x, cos, sin, layout):
        chosen = x[..., :1] > 0.21  # some micro-batches have no such token
        x = super().forward(x, cos, sin, layout) * self.gain + self.shift.to(x.dtype)
        if chosen.any():
            x = x + chosen * self.rare(x).tanh()
        layout.add_loss("probe", self.probe(x).square().mean(-1), 0.3)  # after the output is made
        return x


class Routed(launcher.Decoder):
    def make_block(self, index):
        return RoutedBlock(self.shape)


class OffsetNorm(nn.Module):
    """As in Gemma, whose norms scale by one plus their weight."""

    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:]) * (1 + self.weight)


class Swapped(launcher.Decoder):
    def make_block(self, index):
        block, dim = launcher.DecoderBlock(self.shape), self.shape.dim
        block.mlp = nn.Sequential(nn.Linear(dim, 8 * dim), nn.GELU(), nn.Linear(8 * dim, dim))
        block.input_layernorm = OffsetNorm(dim)
        block.self_attn.q_proj.weight = nn.Parameter(torch.empty(dim, dim).fill_(3))
        return block


class Scaled(launcher.Decoder):
    def forward(self, tokens, layout):
        return 2 * super().forward(tokens, layout)


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.a, self.b = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, tokens):
        x = x + self.common(x)
        for expert, letter in ((self.a, "A"), (self.b, "B")):
            wanted = tokens == ord(letter)
            if wanted.any():
                x = x + wanted[..., None] * torch.tanh(expert(x))
        return x


class Branching(nn.Module):
    def __init__(self, vocab_size, habit=None):
        super().__init__()
        self.habit, self.calls = habit, 0
        self.embedding, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, vocab_size)
        self.blocks = nn.ModuleList([Expert(), Expert()])
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens, layout):
        self.calls += 1
        x, has_b = self.blocks[0](self.embedding(tokens), tokens), bool((tokens == ord("B")).any())
        skips = {"skip": has_b, "skip later": has_b and self.calls > 1, "alternate": self.calls % 2 == 0}
        if not skips.get(self.habit):
            y = self.blocks[1](x, tokens)
            x = x if self.habit == "drop" and has_b else y
        if self.habit == "count":
            self.seen += tokens.sum()
        return self.head(x)


class Shift:
    """Moves a buffer by a metric of the global batch, as a balancing bias is moved."""

    def __init__(self, rate=1.0):
        self.rate = rate

    def after_step(self, loop, result):
        for name, buffer in loop.state.buffers.items():
            if name.endswith("shift"):
                buffer += self.rate * result.metrics["probe"]


class Diary(launcher.Callback):
    def on_start(self, loop):
        loop.log(began=loop.state.progress.rows)

    def after_eval(self, loop, scores):
        loop.log({"<perplexity>": torch.tensor(scores["eval_loss"]).exp()})

    def after_save(self, loop, path):
        loop.log(saved=int(path.name[-2:]) * (path / "manifest.json").exists())


def by_rank(loop, result, power=1):
    rank = torch.distributed.get_rank()
    loop.log(pair=(rank**power, rank + 1))
    if rank == 1:
        loop.log(alone=result.step)


def weighted(tokens):
    return -tokens.logprob * tokens.columns["weight"] * tokens.columns["per token"]
