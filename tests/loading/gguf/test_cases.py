"""A file of each architecture from llama.cpp's converter, against the model that it was made from.

`python -m benchmarks.formats.gguf_architectures LLAMA_CPP --samples` writes the files.
"""

import pytest
import torch
from support.gguf_cases import CASE_SAMPLES, answers, case_config, case_model, case_of, case_sample
from support.gguf_models import rewrite
from support.tiny import relative_error, token_ids
from support.versions import require_type, skip_unless_recent

import offload
from offload.loading.gguf.families.table import FAMILIES
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf

NAMES = sorted(path.name.removesuffix(".gguf.xz") for path in CASE_SAMPLES.iterdir())
# Between them, these use each way in which a family can describe its tensors.
QUICK = ("apertus", "falcon_large", "hrm_text", "laguna", "muse_spark", "stablelm_parallel", "zaya")


def opened(folder, name):
    skip_unless_recent("the shrunk configs are not those that the files were made from")
    require_type(case_of(name).model_type or name)
    return case_sample(folder, name)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in NAMES]
)
def test_it_opens_alone_and_matches(name, tmp_path, caplog):
    model, ids = offload.load(opened(tmp_path, name), dtype=torch.float32), token_ids(1, 40)
    assert relative_error(answers(model, ids), answers(case_model(name), ids)) < 1e-4
    assert not [each for each in caplog.records if each.name == "offload"]


@pytest.mark.parametrize(
    "name",
    [
        *("laguna", "step3p7"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("laguna_wide_gates", "mistral_large4", "mpt")
        ),
    ],
)
def test_its_own_config_may_be_named(name, tmp_path):
    model = offload.load(opened(tmp_path, name), dtype=torch.float32, config=case_config(name))
    ids = token_ids(1, 40)
    assert relative_error(model(ids).logits, case_model(name)(ids).logits) < 1e-4


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("laguna", "rope_theta", "full_attention.rope_theta"),
        ("step3p7", "high_freq_factor", "the factors of"),
    ],
)
def test_a_config_with_layers_of_several_kinds_is_still_compared(name, setting, cause, tmp_path):
    path, config = opened(tmp_path, name), case_config(name).get_text_config()
    config.rope_parameters["full_attention"][setting] *= 2
    with pytest.raises(offload.CheckpointError, match=f"config has .*{cause}"):
        offload.plan(path, config=config)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_a_vision_models_config_that_cannot_be_used_is_refused_with_the_cure(name, tmp_path):
    with pytest.raises(offload.CheckpointError, match="without config="):
        offload.plan(opened(tmp_path, name), config=case_config(name))


def test_multipliers_that_the_weights_hold_are_not_applied_again(tmp_path):
    with pytest.raises(offload.CheckpointError, match=r"already hold its model's .*multiplier"):
        offload.plan(opened(tmp_path, "falcon_h1"), config=case_config("falcon_h1"))


def test_every_family_has_a_sample(tmp_path):
    files = (read_gguf(Folder(name, tmp_path), case_sample(tmp_path, name).name) for name in NAMES)
    assert {each.metadata["general.architecture"] for each in files} == FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("afmoe", "afmoe.attention.sliding_window", 0),
        ("afmoe", "afmoe.expert_gating_func", 1),
        ("beam", "beam.attention.temperature_length", 64),
        ("flint", "flint.attention.rope_pattern", [True] * 4),
        ("mpt", "mpt.attention.max_alibi_bias", 16.0),
        ("olmo3", "olmo2.rope.scaling.attn_factor", 2.0),
        ("phimoe", "phimoe.expert_used_count", 3),
    ],
)
def test_a_key_that_the_model_cannot_follow_is_refused(name, key, value, tmp_path):
    path = rewrite(opened(tmp_path, name), tmp_path / "tuned.gguf", keys={key: value})
    with pytest.raises(offload.CheckpointError, match=f"OFFLOAD_IGNORE_GGUF_KEYS={key}"):
        offload.plan(path)


def test_olmo3s_whole_yarn_scale_in_an_older_file_is_not_applied_twice(tmp_path):
    keys = {"olmo2.rope.scaling.yarn_attn_factor": None}
    plain = rewrite(opened(tmp_path, "olmo3"), tmp_path / "plain.gguf", keys=keys)
    keys = {"olmo2.rope.scaling.attn_factor": 1.1386294}  # 1 + ln(4) / 10
    older = rewrite(plain, tmp_path / "older.gguf", keys=keys)
    assert torch.equal(*(offload.load(each)(token_ids()).logits for each in (plain, older)))


def test_a_muse_with_trained_query_norms_is_refused(tmp_path):
    def train(tensors):
        values, kind = tensors["blk.2.attn_q_norm.weight"]
        tensors["blk.2.attn_q_norm.weight"] = values * 2, kind

    path = rewrite(opened(tmp_path, "muse_glimmer"), tmp_path / "tuned.gguf", train)
    with pytest.raises(offload.CheckpointError, match="weights of its own in attn_q_norm"):
        offload.plan(path)


def test_muses_loss_is_of_its_capped_logits(tmp_path):
    model, ids = offload.load(opened(tmp_path, "muse_glimmer"), dtype=torch.float32), token_ids()
    expected = case_model("muse_glimmer")(ids, labels=ids).loss
    torch.testing.assert_close(model(ids, labels=ids).loss, expected)
