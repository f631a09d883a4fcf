"""Runs a small model in a third of its size, and prints the plan, the text and the speed."""

import time

from transformers import AutoTokenizer, TextStreamer

import offload

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = "90MB"  # its weights take 269 MB

print(offload.plan(NAME, ram=BUDGET), end="\n\n")

model = offload.load(NAME, ram=BUDGET)
tokenizer = AutoTokenizer.from_pretrained(NAME)
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": "Why is the sky blue?"}],
    add_generation_prompt=True,
    return_tensors="pt",
)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

start = time.perf_counter()
output = model.generate(**inputs, max_new_tokens=80, streamer=streamer)
seconds = time.perf_counter() - start

tokens = output.shape[1] - inputs["input_ids"].shape[1]
stats = offload.stats(model)
print(
    f"\n{tokens} tokens at {tokens / seconds:.1f} tokens/s, with {stats.hit_rate:.0%} of the "
    f"weights in RAM and the drive at {stats.bytes_read / stats.read_seconds / 1e9:.1f} GB/s"
)
