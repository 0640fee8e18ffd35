"""Model folders as people really have them. Each function rewrites a folder that `save_model` has made.

It may return a plain folder of the model that is meant, if transformers cannot load the rewritten one here.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def read_tensors(folder):
    return {
        key: x for file in sorted(folder.glob("model*.safetensors")) for key, x in load_file(file).items()
    }


def take_tensors(folder):
    tensors = {key: tensor.clone() for key, tensor in read_tensors(folder).items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    return tensors


def write(folder, tensors, name=SINGLE):
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / name, {"format": "pt"})


def add_tensors(folder, more):
    write(folder, take_tensors(folder) | more)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def configure(folder, **changes):
    edit_json(folder / "config.json", **changes)


def plain_copy(folder, tensors=None):
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    if tensors:
        take_tensors(copy)
        write(copy, tensors)
    return copy


def halved(tensors):
    return {key: tensor / 2 for key, tensor in tensors.items()}


def sharded(folder):
    """As `save_model` leaves it."""


def named_weights(folder):
    tensors = take_tensors(folder)
    write(folder, halved(tensors))
    write(folder, tensors, "tuned.safetensors")
    configure(folder, transformers_weights="tuned.safetensors")


def variant_beside(folder):
    write(folder, halved(read_tensors(folder)), "model.fp16.safetensors")


def variant_alone(folder):
    write(folder, take_tensors(folder), "model.fp16.safetensors")


def stale_shards(folder):
    write(folder, halved(read_tensors(folder)), "model-00009-of-00009.safetensors")


def rank_files(folder):
    write(folder, halved(read_tensors(folder)), "shard-00001-model-00001-of-00001.safetensors")


def single_beside_index(folder):
    write(folder, halved(read_tensors(folder)))


def consolidated_beside(folder):
    write(folder, {"tok_embeddings.weight": torch.ones(258, 32)}, "consolidated.safetensors")
    (folder / "params.json").write_text('{"dim": 32}')


def pickled(folder):
    torch.save(take_tensors(folder), folder / "pytorch_model.bin")


def pickled_shards(folder):
    """The first shard has the format from before torch 1.6, which cannot be mapped."""
    tensors, places = take_tensors(folder), {}
    for number in (0, 1):
        name, keys = f"pytorch_model-0000{number + 1}-of-00002.bin", list(tensors)[number::2]
        torch.save({key: tensors[key] for key in keys}, folder / name, _use_new_zipfile_serialization=number)
        places |= dict.fromkeys(keys, name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def compiled_prefix(folder):
    plain = plain_copy(folder)
    write(folder, {f"_orig_mod.{key}": tensor for key, tensor in take_tensors(folder).items()})
    return plain


def versioned_config(folder):
    shutil.copy(folder / "config.json", folder / "config.4.0.0.json")
    configure(folder, configuration_files=["config.4.0.0.json"], rms_norm_eps=0.5)


def unused_code(folder):
    (folder / "modeling_own.py").write_text("raise RuntimeError")
    configure(folder, auto_map={"AutoModelForCausalLM": "modeling_own.Own"})


def rotary_buffers(folder):
    add_tensors(folder, {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(4) for n in (0, 1)})


def mask_buffers(folder):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    add_tensors(folder, masks | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)})


def value_head(folder):
    add_tensors(folder, {"v_head.summary.weight": torch.ones(1, 32), "v_head.summary.bias": torch.ones(1)})


def tied_head_stored(folder):
    add_tensors(folder, {"lm_head.weight": read_tensors(folder)["model.embed_tokens.weight"]})


def tied_head_differs(folder):
    configure(folder, tie_word_embeddings=True)


def tied_head_differs_in_one_row(folder):
    """As after training a new token. The table is larger than any sample of it."""
    table = torch.randn(4096, 32) / 8
    head = table.clone()
    head[ord("e")] += 1
    add_tensors(folder, {"model.embed_tokens.weight": table, "lm_head.weight": head})
    configure(folder, vocab_size=4096, tie_word_embeddings=True)


def no_head(folder):
    tensors = take_tensors(folder)
    write(folder, {key.removeprefix("model."): x for key, x in tensors.items() if key != "lm_head.weight"})


def classifier(folder):
    add_tensors(folder, {"score.weight": torch.ones(1, 32)})
    configure(folder, architectures=["Qwen2ForSequenceClassification"])


def fewer_layers_in_config(folder):
    configure(folder, num_hidden_layers=1)


def norms_without_a_place(folder):
    """A Qwen3 that was relabelled as a Llama."""
    add_tensors(folder, {f"model.layers.0.self_attn.{x}_norm.weight": torch.rand(8) for x in "qk"})


def unmerged_lora_layers(folder):
    """The state of a peft model, saved as if it were merged."""
    layer = "model.layers.0.self_attn.q_proj"
    factors = {f"{layer}.lora_A.default.weight": torch.ones(2, 32)}
    add_tensors(folder, factors | {f"{layer}.lora_B.default.weight": torch.ones(32, 2)})


def partial_rotary(folder):
    configure(
        folder, rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    )


def older_rope_keys(folder):
    configure(folder, rope_parameters=None, rope_theta=50, rope_scaling={"type": "linear", "factor": 4})


def idle_window(folder):
    configure(folder, sliding_window=4, use_sliding_window=False)


def int8_without_config(folder):
    """As bitsandbytes saved it before there was a `quantization_config`."""
    tensors = take_tensors(folder)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        scale = tensors[key].abs().amax(1)
        tensors[key] = (tensors[key] / scale[:, None] * 127).round().to(torch.int8)
        tensors[key.replace(".weight", ".SCB")] = scale
    write(folder, tensors)


def in_fp8_blocks(matrix, block):
    """Return the fp8 values, a scale for each block, and the matrix that the two stand for."""
    values, meant = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    rows, columns = (range(0, size, step) for size, step in zip(matrix.shape, block, strict=True))
    scales = torch.empty(len(rows), len(columns))
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            part = slice(row, row + block[0]), slice(column, column + block[1])
            scales[i, j] = matrix[part].abs().max() / 448
            values[part] = (matrix[part] / scales[i, j]).to(values.dtype)
            meant[part] = values[part].float() * scales[i, j]
    return values, scales, meant


def fp8(folder, block=(10, 7)):
    """As DeepSeek-V3 and Qwen3-FP8. By default the block divides no matrix, and no rank's slice."""
    tensors, stored = read_tensors(folder), {}
    for key in [key for key in tensors if "_proj" in key and key.endswith(".weight")]:
        if tensors[key].ndim == 2:
            stored[key], stored[f"{key}_scale_inv"], tensors[key] = in_fp8_blocks(tensors[key], block)
    plain = plain_copy(folder, tensors)
    add_tensors(folder, stored)
    method = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    }
    if text := json.loads((folder / "config.json").read_text()).get("text_config"):
        configure(folder, text_config=text | {"quantization_config": method})
    else:
        configure(folder, quantization_config=method)
    return plain


def fp8_by_tensor(folder):
    """As NVIDIA's releases, with the method in a file of its own."""
    tensors, stored = read_tensors(folder), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        stored[key], scale, tensors[key] = in_fp8_blocks(tensors[key], tensors[key].shape)
        stored |= {f"{key}_scale": scale[0, 0], key.replace(".weight", ".input_scale"): torch.tensor(0.1)}
    plain = plain_copy(folder, tensors)
    add_tensors(folder, stored)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    return plain


def mxfp4(folder):
    """As gpt-oss, with random codes. transformers' own function says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, stored = take_tensors(folder), {}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors[key].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        tensors[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    plain = plain_copy(folder, tensors)
    write(folder, {key: x for key, x in tensors.items() if f"{key}_blocks" not in stored} | stored)
    configure(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return plain


def prediction_layer(folder):
    """As DeepSeek-V3 and GLM-4.5 store multi-token prediction: in one more block."""
    last = {key: x for key, x in read_tensors(folder).items() if ".layers.1." in key}
    more = {key.replace(".layers.1.", ".layers.2."): tensor for key, tensor in last.items()}
    more["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    add_tensors(folder, more | {"model.layers.2.shared_head.head.weight": torch.randn(258, 32)})
    configure(folder, num_nextn_predict_layers=1)


def prediction_module(folder):
    """As Qwen3-Next and Qwen3.5 store it."""
    add_tensors(folder, {"mtp.fc.weight": torch.randn(32, 64), "mtp.norm.weight": torch.rand(32)})


def as_deepseek(folder):
    """The official DeepSeek-V3 is in fp8, prediction layer included, and names code of its own."""
    prediction_layer(folder)
    unused_code(folder)
    return fp8(folder)
