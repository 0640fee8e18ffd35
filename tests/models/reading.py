"""What this Python's transformers makes of some folders. As a script, it runs under transformers 4."""

import json
import sys
from pathlib import Path

import torch
import transformers

TOKENS = list(b"a mesh of ranks, in a ring")
TEXTS = ["In 2024, 12345 cafe\u0301s  didn't\n\n\topen. 水", " <plan>walk<plan> on", ""]
CHAT = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "<plan>walk"}]


@torch.no_grad()
def read(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    return {
        "logits": model(torch.tensor([TOKENS])).logits[0, :, :256].tolist(),
        "ids": ids,
        "bare": [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS],
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
        "inputs": sorted(tokenizer("a")),
        "chat": chat,
        "special": sorted(set(tokenizer.all_special_ids)),
        "stops": model.generation_config.eos_token_id,
    }


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57.")
    found = {}
    for folder in sys.argv[2:]:
        try:
            found[Path(folder).name] = read(folder)
        except Exception as error:
            found[Path(folder).name] = repr(error)
    Path(sys.argv[1]).write_text(json.dumps(found))
