"""An offloaded model is an ordinary transformers model: here T5, with beams and a padded batch."""

from transformers import AutoTokenizer

import offload

NAME = "google-t5/t5-small"

model = offload.load(NAME, ram="180MB")
tokenizer = AutoTokenizer.from_pretrained(NAME)
sentences = ["The house is small.", "I read a good book yesterday."]
prompts = [f"translate English to German: {sentence}" for sentence in sentences]
inputs = tokenizer(prompts, padding=True, return_tensors="pt")
output = model.generate(**inputs, num_beams=3, max_new_tokens=20)
print(*tokenizer.batch_decode(output, skip_special_tokens=True), sep="\n")
offload.close(model)
