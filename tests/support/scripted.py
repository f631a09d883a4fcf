"""A real server whose model says what a test has written down, and notes the prompts it gets."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from support.servers import serving

from offload.decoding.replies.choosing import Sampler

FAILURE = "\x07"  # The model fails where its script has this character.


class Script:
    """The replies to come and the prompts so far, in files that both processes share."""

    def __init__(self, folder):
        self._replies, self._prompts = Path(folder, "replies.json"), Path(folder, "prompts.jsonl")

    def say(self, *replies):
        """Sets the next replies. The last one is repeated."""
        self._replies.write_text(json.dumps(replies))
        self._prompts.write_text("")

    @property
    def prompts(self):
        return [json.loads(each) for each in self._prompts.read_text().splitlines()]

    def reply_to(self, prompt):
        replies = json.loads(self._replies.read_text())
        reply = replies[min(len(self.prompts), len(replies) - 1)]
        with self._prompts.open("a") as file:
            print(json.dumps(prompt), file=file)
        return reply


def follow_script(folder):
    """Runs in the server's process. Sampling and grammars still apply to the wanted tokens."""
    script, choose = Script(folder), Sampler.choose
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def scripted(sampler, ids, logits, allowed):
        if not hasattr(sampler, "wanted"):
            reply = script.reply_to(tokenizer.decode(ids))
            sampler.wanted = iter(tokenizer.encode(reply, add_special_tokens=False))
        token = next(sampler.wanted, tokenizer.eos_token_id)
        if tokenizer.decode([token]) == FAILURE:
            raise ArithmeticError("The script ends badly.")
        return choose(sampler, ids, logits.index_fill(0, torch.tensor(token), 1000), allowed)

    Sampler.choose = scripted


@contextmanager
def serving_script(folder, *flags):
    """Yields a server for the model in the folder, with its `script`."""
    before = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        f"from support.scripted import follow_script; follow_script({str(folder)!r})\n"
        "from offload.serving import exchange; exchange.KEEP_ALIVE_SECONDS = 0.002"
    )
    with serving(folder, *flags, before=before) as server:
        server.script = Script(folder)
        yield server
