"""What trials on a small copy of a transformers model show it to take, kept from one start to the next."""

import copy
import inspect
from collections import Counter
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.cache import Cache
from launcher.modeling import hf_forward
from launcher.modeling.experts import is_stack
from launcher.modeling.hf_multimodal import Wrapper
from launcher.modeling.hf_probe import find_own_mixing
from launcher.modeling.hf_shrink import VOCAB, Construct, agree, small_copy
from launcher.modeling.hf_stages import Ends, Forward, cut_stage, find_ends, run_stage
from launcher.modeling.hf_tensor import halve_layers, with_tensor_plan
from launcher.modeling.source import language_config
from launcher.modeling.spec import find_blocks
from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan

_KERNELS = ("fla", "mamba_ssm", "causal_conv1d", "kernels")  # transformers calls these if they are there


@dataclass(frozen=True)
class Verdict:
    own_mixing: str | None  # as in ModelSpec
    ends: Ends
    stage_obstacle: str | None  # as in ParallelPlan
    splits_exactly: bool  # under its plan for tensor parallelism, if it has one


def find_verdict(whole: Any, construct: Construct, wrapper: Wrapper | None, config: Config) -> Verdict:
    """A refusal is not kept, since its cause may be a missing package. Nor is one on a repository's code."""
    settings = language_config(whole)
    if config.model.trust_remote_code:
        return _try(settings, construct, wrapper)
    has_tried = False

    def compute() -> dict[str, Any]:
        nonlocal has_tried
        has_tried = True
        return asdict(_try(settings, construct, wrapper))

    try:
        stored = Cache(config.data.cache_dir).value("probe", _key(whole), compute)
    except UsageError:
        if has_tried:
            raise
        stored = compute()  # the cache cannot be written, and this much needs none
    return Verdict(**stored | {"ends": Ends(**stored["ends"])})


def plan_of(network: Any) -> ParallelPlan:
    names = {module: name for name, module in network.named_modules()}
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UsageError(
            f"The {network.config.model_type} model is not supported: its head is not one Linear."
        )
    return ParallelPlan(find_blocks(network), names[network.get_input_embeddings()], names[head])


def _key(whole: Any) -> list[Any]:
    """The config, our code and the model's, and the libraries beneath them."""
    ours = Path(__file__).parents[1]
    folders = [ours / "modeling", ours / "parallel"]
    folders += [Path(inspect.getfile(type(config))).parent for config in (whole, language_config(whole))]
    code = xxhash.xxh3_128()
    for folder in folders:
        for file in sorted(folder.rglob("*.py")):
            code.update(file.read_bytes())
    lines = whole.to_json_string(use_diff=False).splitlines()
    settings = [line for line in lines if '"_name_or_path"' not in line]
    kernels = [name for name in _KERNELS if find_spec(name)]
    return [settings, code.hexdigest(), torch.__version__, transformers.__version__, kernels]


def _try(settings: Any, construct: Construct, wrapper: Wrapper | None) -> Verdict:
    own_mixing = find_own_mixing(settings, construct)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tokens = torch.randint(3, VOCAB, (1, 9))
        model, logits = small_copy(settings, construct, [tokens])
        if wrapper:
            wrapper.check_text_only(model, tokens, logits)
        forward: Forward = hf_forward.hidden_states_by_own_attention
        if not own_mixing:
            weights, forward = model.state_dict(), hf_forward.hidden_states
            model = construct(model.config, hf_forward.ATTENTION).eval()
            model.load_state_dict(weights)
            hf_forward.route_through_layout(model)
        plan = plan_of(model)
        ends, obstacle = _try_stages(model, plan, forward, tokens)
        return Verdict(own_mixing, ends, obstacle, not own_mixing and _try_halves(model, plan, tokens))


def _one_document(tokens: Tensor) -> Layout:
    return Layout.whole(torch.arange(tokens.shape[1])[None])


def _try_stages(model: Any, plan: ParallelPlan, forward: Forward, tokens: Tensor) -> tuple[Ends, str | None]:
    """With a stage for each block, and one for what follows them."""
    name, layout = f"The {model.config.model_type} model", _one_document(tokens)
    expected, count = forward(model, tokens, layout), len(plan.blocks_of(model))
    obstacle = f"{name} hands more than one hidden state from block to block"
    try:
        ends = find_ends(plan, model, lambda: forward(model, tokens, layout))
        hidden, holders = tokens, Counter[str]()
        for index in range(count + 1):
            stage = cut_stage(plan, ends, model, range(index, index + 1), index == 0, index == count)
            holders.update(key for key, _ in stage.named_parameters(remove_duplicate=False))
            hidden = run_stage(forward, stage, hidden, layout)
            if hidden.shape != expected.shape:
                return ends, obstacle
    except Exception:
        return Ends(), obstacle
    if not agree(hidden, expected):
        return ends, obstacle
    ties = holders.keys() - dict(model.named_parameters()).keys() - {f"{plan.head}.weight"}
    if ties or max(holders.values()) > 1:
        return ends, f"{name} has weights that belong to no one block or end"
    return ends, None


def _try_halves(model: Any, plan: ParallelPlan, tokens: Tensor) -> bool:
    """A count that two ranks cannot share is left to the refusal that names it."""
    mixtures = (name for name, module in model.named_modules() if any(map(is_stack, module.children())))
    plan = with_tensor_plan(replace(plan, tokenwise=tuple(mixtures)), model)
    if not plan.tensor_units or any(count % 2 for count in plan.tensor_units.values()):
        return True
    layout, halved = _one_document(tokens), copy.deepcopy(model)
    try:
        halve_layers(plan, halved)
        found = hf_forward.hidden_states(halved, tokens, layout)
    except Exception:
        return False
    return agree(found, hf_forward.hidden_states(model, tokens, layout))
