"""One training loop, for offload and for plain torch."""

import torch
import transformers
from support.tiny import token_ids

import offload

FLOAT32 = {"dtype": torch.float32}
CLIP = 0.5


def plain(folder, auto="CausalLM", **options):
    model_class = getattr(transformers, f"AutoModelFor{auto}")
    return model_class.from_pretrained(folder, **FLOAT32 | options).train()


def batch(seed, size=2, length=12):
    ids = token_ids(size, length, seed)
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "labels": labels}


def groups_of(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0, "lr": 4e-3},
    ]


def ours(model):
    return offload.AdamW(groups_of(model), lr=2e-3, eps=1e-6, max_grad_norm=CLIP)


def torchs(model, **options):
    return torch.optim.AdamW(groups_of(model), lr=2e-3, eps=1e-6, **options)


def train(model, make_optimizer, steps=3, accumulation=2, seed=0, **inputs):
    """With clipping, accumulation, weight decay and a scheduler. Gives each batch's loss."""
    torch.manual_seed(seed)
    optimizer, losses = make_optimizer(model), []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps + 1)
    for step in range(steps):
        for part in range(accumulation):
            loss = model(**batch((step * accumulation + part) % 5), **inputs).loss
            (loss / accumulation).backward()
            losses.append(loss.item())
        if not isinstance(optimizer, offload.AdamW):
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return torch.tensor(losses)


def values_of(model):
    return {name: torch.tensor(each.tolist()) for name, each in model.named_parameters()}


def assert_same_weights(model, reference, tolerance=2e-5):
    torch.testing.assert_close(values_of(model), values_of(reference), atol=tolerance, rtol=0)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | options)
    return peft.get_peft_model(model, config)
