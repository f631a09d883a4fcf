"""What each patch of transformers does, and that it fails loudly and leaves nothing behind."""

import json
import logging
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from transformers import initialization
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import offload
from offload.activations.context import chunkable_length
from offload.base.errors import OffloadError
from offload.integrations.attention_names import AttentionBackend, attention_name
from offload.integrations.blocks import find_blocks
from offload.integrations.experts import apply_gate, gate_settings
from offload.integrations.generation_setup import adjust_logits_processors
from offload.integrations.hooks import has_users_hooks
from offload.integrations.keywords import OUTPUTS, first_asked
from offload.integrations.model_facts import has_modern_attention, mark_initialized, unsaved_keys
from offload.integrations.quiet import quiet_transformers, without_one_time_warnings

PROMPT = torch.arange(3, 11)[None]
GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.fixture
def plain(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)


@pytest.mark.parametrize("way", ["keywords", "config", "positional config", "the model's config"])
def test_generate_does_not_compile_and_changes_no_config(llama, plain, monkeypatch, tmp_path, way):
    compile_config, compiled = transformers.CompileConfig(), []
    compile_config._compile_all_devices = True  # Otherwise it never compiles on the CPU.
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    settings = GREEDY | {"cache_implementation": "static", "compile_config": compile_config}
    settings["disable_compile"] = False
    config = transformers.GenerationConfig(**settings)

    def generate(model):
        if way == "keywords":
            return model.generate(PROMPT, **settings)
        if way == "config":
            return model.generate(PROMPT, generation_config=config)
        if way == "positional config":
            return model.generate(PROMPT, config)
        model.generation_config.update(**settings)
        return model.generate(PROMPT)

    expected = generate(plain)
    assert compiled, "transformers would have compiled a plain model"
    compiled.clear()
    model = offload.load(llama, dtype=torch.float32)
    assert torch.equal(generate(model), expected)
    assert not compiled
    assert config.disable_compile is False
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert ("disable_compile" in saved) == (way == "the model's config")
    assert not saved.get("disable_compile")


def test_an_attention_backend_is_registered_until_its_last_user_is_gone():
    backend = AttentionBackend("test", lambda name: f"attends as {name}", lambda name: name)
    users = [torch.nn.Identity(), torch.nn.Identity()]
    assert "test_sdpa" not in ALL_ATTENTION_FUNCTIONS
    backend.register_for(users[0])
    backend.register_for(users[1])
    users.pop()
    assert ALL_ATTENTION_FUNCTIONS["test_sdpa"]() == "attends as sdpa"
    assert ALL_MASK_ATTENTION_FUNCTIONS["test_eager"]() == "eager"
    users.pop()
    assert "test_sdpa" not in ALL_ATTENTION_FUNCTIONS
    assert "test_eager" not in ALL_MASK_ATTENTION_FUNCTIONS


def test_a_model_that_is_gone_leaves_transformers_tables_as_they_were(llama):
    script = f"""
import gc, torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as table
before = set(table)
import offload
model = offload.load({str(llama)!r})
model.generate(torch.arange(3, 11)[None], max_new_tokens=3)
assert "offload_sdpa" in table
del model
gc.collect(), gc.collect()
assert set(table) == before, set(table) - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_progress_bars_are_hidden_for_a_while():
    def hook(factory, args, kwargs):
        return "the user's bar"

    earlier = transformers.logging.set_tqdm_hook(hook)
    try:
        with quiet_transformers():
            assert list(transformers.logging.tqdm(range(3))) == [0, 1, 2]
        assert transformers.logging.tqdm(range(3)) == "the user's bar"
    finally:
        transformers.logging.set_tqdm_hook(earlier)


def test_a_one_time_warning_is_kept_for_later_and_other_threads_give_theirs(caplog):
    logger = logging.getLogger("one_time_warnings")
    with without_one_time_warnings():
        logger.warning_once("ours")
        thread = threading.Thread(target=lambda: logger.warning_once("theirs"))
        thread.start()
        thread.join()
    logger.warning_once("ours")
    assert caplog.messages == ["theirs", "ours"]


def test_logits_processors_are_adjusted_for_one_model(plain, reference):
    only_seven = transformers.SequenceBiasLogitsProcessor([[[7], 1e6]])
    adjust_logits_processors(plain, lambda *_: transformers.LogitsProcessorList([only_seven]))
    assert plain.generate(PROMPT, **GREEDY)[0, -3:].tolist() == [7, 7, 7]
    assert reference.generate(PROMPT, **GREEDY)[0, -3:].tolist() != [7, 7, 7]


def test_transformers_own_hooks_are_not_taken_for_a_users(plain):
    plain(PROMPT, output_hidden_states=True)
    assert not any(map(has_users_hooks, plain.modules()))
    plain.lm_head.register_forward_hook(lambda *_: None)
    assert has_users_hooks(plain.lm_head)


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_that_the_config_asks_for_is_seen(plain, name):
    plain.set_attn_implementation("eager")
    setattr(plain.config, name, True)
    assert first_asked(plain, {}, OUTPUTS) == name
    assert first_asked(plain, {name: False}, OUTPUTS) is None


def test_a_marked_tensor_is_not_initialized_again():
    marked, other = torch.ones(2), torch.ones(2)
    mark_initialized(marked)
    assert initialization.zeros_(marked).all()
    assert not initialization.zeros_(other).any()


def test_a_replaced_gate_is_used_and_noticed(mixture):
    model = type(mixture[1]).from_pretrained(mixture[0])
    experts = model.model.layers[0].mlp.experts
    before = gate_settings(experts)
    experts._apply_gate = torch.neg
    assert apply_gate(experts, torch.ones(1)) == -1
    assert gate_settings(experts) != before


def test_a_model_that_keeps_a_state_in_its_modules_is_never_chunked(reference):
    """Its cache looks like any other's, so only its modules give it away."""
    with torch.device("meta"):
        model = type(reference)(reference.config)
        assert chunkable_length(model)
        model.model.layers[0].mixer = torch.nn.Conv1d(4, 4, 2)
    assert not chunkable_length(model)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("_no_split_modules", find_blocks),
        ("_supports_sdpa", has_modern_attention),
        ("_keys_to_ignore_on_save", unsaved_keys),
        ("_get_logits_processor", lambda model: adjust_logits_processors(model, max)),
        ("_attn_implementation_internal", lambda model: attention_name(model.config)),
        ("_experts_implementation", gate_settings),
        ("warning_once", lambda _: without_one_time_warnings().__enter__()),
    ],
)
def test_a_name_that_transformers_has_dropped_is_an_error(plain, monkeypatch, name, use):
    owners = [plain, plain.config, *type(plain).__mro__, *type(plain.config).__mro__]
    for owner in (*owners, transformers.logging):
        if name in vars(owner):
            monkeypatch.delattr(owner, name)
    with pytest.raises(OffloadError, match=f"{name}, which transformers"):
        use(plain)
