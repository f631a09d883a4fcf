"""Edits a saved checkpoint, to give it the names and the layout of the published one."""

import json
import re

from safetensors.torch import load_file, save_file


def edit_config(folder, edit):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    edit(config.get("text_config", config))
    path.write_text(json.dumps(config))


def edit_tensors(folder, edit):
    """`edit` yields the names and tensors that take one tensor's place."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    edited = {new: each.clone() for name in tensors for new, each in edit(name, tensors[name])}
    save_file({name: each.contiguous() for name, each in edited.items()}, path, {"format": "pt"})


def edited(edit):
    return lambda folder: edit_tensors(folder, edit)


def renamed(replacements):
    """Returns a `publish` that replaces regular expressions in the tensors' names."""

    def rename(name, tensor):
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        yield name, tensor

    return edited(rename)
