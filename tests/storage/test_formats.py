import json
import os
import random
import zipfile

import pytest
import safetensors.torch
import torch

from offload import CheckpointError
from offload.storage import safetensors_format, torch_format
from offload.storage.files import LocalFile


def values_of(stored):
    file, offset, length = stored.extent
    assert offset + length <= file.size
    flat = torch.tensor(list(file.read(offset, length)), dtype=torch.uint8).view(stored.encoding)
    return flat.as_strided(stored.shape, stored.stride)


def assorted_tensors():
    torch.manual_seed(0)
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)
    tensors = {f"é {dtype}": (torch.randn(3, 5) * 9).to(dtype) for dtype in dtypes}
    return tensors | {"scalar": torch.tensor(2.5), "cube": torch.randn(2, 1, 3)}


def write_header(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return LocalFile(path)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_reads_what_safetensors_writes(tmp_path):
    tensors = assorted_tensors()
    safetensors.torch.save_file(tensors | {"empty": torch.zeros(0, 4)}, tmp_path / "a", {"x": "y"})
    index = safetensors_format.read_index(LocalFile(tmp_path / "a"))
    assert index.pop("empty").shape == (0, 4)
    torch.testing.assert_close({name: values_of(each) for name, each in index.items()}, tensors)


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry()}, 4, "truncated"),
        ({"a": entry()}, 12, "follow its last tensor"),
        ({"a": entry(shape=[3])}, 8, "do not match its shape"),
        ({"a": entry(offsets=[8, 0])}, 8, "do not match its shape"),
        ({"a": entry(), "b": entry(offsets=[4, 12])}, 12, "does not start where"),
        ({"a": entry(offsets=[4, 12])}, 12, "does not start where"),
        ({"a": entry(shape=[-2])}, 8, "valid dtype, shape"),
        ({"a": entry(shape=[2.0])}, 8, "valid dtype, shape"),
        ({"a": entry(shape=[2**40, 2**40, 0], offsets=[0, 0])}, 0, "valid dtype, shape"),
        ({"a": entry(dtype="F6_E2M3")}, 8, "F6_E2M3"),
        ({"a": 1}, 0, "valid dtype, shape"),
        ([], 0, "not a JSON object"),
        (b'{"a": 1, "a": 2}', 0, "appears twice"),
        (b"[" * 100_000, 0, "not valid JSON"),
        (b"\xff\xfe", 0, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_named(tmp_path, header, size, cause):
    with pytest.raises(CheckpointError, match=cause):
        safetensors_format.read_index(write_header(tmp_path / "a", header, bytes(size)))


def test_the_header_limit_is_stated(tmp_path):
    (tmp_path / "a").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(CheckpointError, match="limit is 100 MB"):
        safetensors_format.read_index(LocalFile(tmp_path / "a"))


def test_reads_what_torch_saves_views_and_parameters_included(tmp_path):
    base = torch.randn(6, 8)
    tensors = assorted_tensors() | {
        "transposed": base.t(),
        "sliced": base[2:, 1::2],
        "parameter": torch.nn.Parameter(base),
    }
    state = torch.nn.Linear(2, 2).state_dict()
    state.update(tensors)
    torch.save(state, tmp_path / "a.bin")
    index = torch_format.read_index(LocalFile(tmp_path / "a.bin"))
    torch.testing.assert_close({name: values_of(each) for name, each in index.items()}, state)


def test_code_in_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": Trap()}, tmp_path / "a.bin")
    with pytest.raises(CheckpointError, match="mkdir"):
        torch_format.read_index(LocalFile(tmp_path / "a.bin"))
    assert not (tmp_path / "ran").exists()


def test_pickles_that_cannot_be_read_in_place(tmp_path):
    torch.save(assorted_tensors(), tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    torch.save(assorted_tensors(), tmp_path / "a.bin")
    with (
        zipfile.ZipFile(tmp_path / "a.bin") as plain,
        zipfile.ZipFile(tmp_path / "packed.bin", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    os.truncate(tmp_path / "a.bin", 900)
    for name, cause in (("old", r"before 1\.6"), ("packed", "compressed"), ("a", "truncated")):
        with pytest.raises(CheckpointError, match=cause):
            torch_format.read_index(LocalFile(tmp_path / f"{name}.bin"))


@pytest.mark.parametrize(
    ("save", "reader"),
    [(safetensors.torch.save_file, safetensors_format), (torch.save, torch_format)],
)
def test_random_damage_gives_our_error_or_tensors_inside_the_file(tmp_path, save, reader):
    save(assorted_tensors(), tmp_path / "a")
    original, rng, refused = (tmp_path / "a").read_bytes(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"0189-[]"])
        (tmp_path / "a").write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            index = reader.read_index(file := LocalFile(tmp_path / "a"))
        except CheckpointError:
            refused += 1
        else:
            assert all(0 <= sum(each.extent[1:]) <= file.size for each in index.values())
    assert 200 < refused < 600
