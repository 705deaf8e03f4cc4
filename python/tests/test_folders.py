"""Which files of a folder are its model, and what is refused as not whole."""

import json
import os
import struct

import numpy as np
import pytest
from safetensors.numpy import save

import nvm_gpu
from nvm_gpu.numpy import load_file

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    """Each file's one tensor has the name given, and holds that file's number."""

    def make(files):
        for number, (file, content) in enumerate(files.items()):
            if isinstance(content, dict):
                (tmp_path / file).write_text(json.dumps({"weight_map": content}))
            else:
                (tmp_path / file).write_bytes(save({it: np.array(number) for it in content}))
        return tmp_path

    return make


def shard(number, count=2, infix=""):
    return f"model{infix}-{number:05}-of-{count:05}.safetensors"


DIFFUSERS = {
    "diffusion_pytorch_model.safetensors": "w",
    "diffusion_pytorch_model.fp16.safetensors": "w",
}
SHARDS = {shard(1): "a", shard(2): "b", shard(1, 1, ".fp16"): "ab"}


@pytest.mark.parametrize(
    ("files", "variant", "wanted"),
    [
        (DIFFUSERS, None, {"w": 0}),
        (DIFFUSERS, "fp16", {"w": 1}),
        ({"model.fp16.safetensors": "w"}, None, {"w": 0}),
        (SHARDS, None, {"a": 0, "b": 1}),
        (SHARDS, "fp16", {"a": 2, "b": 2}),
        ({**SHARDS, "model.safetensors.index.x.json": {"b": shard(2)}}, "x", {"b": 1}),
        ({"consolidated.safetensors": "a", shard(1): "a", INDEX: {"a": shard(1)}}, None, {"a": 1}),
        (
            {shard(1): "ab", shard(2): "b", INDEX: {"b": shard(2), "a": shard(1)}},
            None,
            {"a": 0, "b": 1},
        ),
        ({shard(1): "ab", INDEX: {"a": shard(1)}}, None, {"a": 0, "b": 0}),
        ({"model.safetensors": "a", INDEX: {"a": shard(1)}}, None, {"a": 0}),
        (
            {
                "model.safetensors": "a",
                "draft": "b",
                INDEX: {"a": "model.safetensors", "b": "draft"},
            },
            None,
            {"a": 0, "b": 1},
        ),
        ({"s-0-of-2.safetensors": "a", "s-1-of-2.safetensors": "b"}, None, {"a": 0, "b": 1}),
    ],
)
def test_the_hub_s_layouts(folder, files, variant, wanted):
    assert load_file(folder(files), variant=variant) == wanted


@pytest.mark.parametrize(
    ("files", "variant", "words"),
    [
        ({shard(1, 3): "a", shard(3, 3): "c"}, None, f"2 of 3 shards, and lacks {shard(2, 3)}"),
        ({shard(1, 4_000_000_000): "a"}, None, "lacks model-00002"),
        (
            {shard(1): "a", INDEX: {"b": shard(1)}},
            None,
            'has no tensor "b", though .*index.json says',
        ),
        (DIFFUSERS, "bf16", "no weights of the variant"),
        (
            {"model.fp16.safetensors": "w", "model.bf16.safetensors": "w"},
            None,
            "both .*\n.*a variant",
        ),
    ],
)
def test_a_model_that_is_not_whole_or_not_one(folder, files, variant, words):
    with pytest.raises(ValueError, match=words.replace('"', ".")):
        load_file(folder(files), variant=variant)


def test_a_link_whose_blob_is_gone_is_named(tmp_path):
    os.symlink("../blobs/0123abcd", tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="a link to ../blobs/0123abcd"):
        load_file(tmp_path)


def entry(start, end):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"a": entry(0, 3)}, "too long: its last tensor ends at"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "damaged"),
        ({"a": entry(0, 4), "b": entry(2, 4)}, "damaged"),
        ({"a": entry(0, 4), "__metadata__": {"step": 1}}, "damaged"),
    ],
)
def test_what_safetensors_refuses_as_damaged(tmp_path, header, words):
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + b"1234")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=words):
            load_file(path)
        with pytest.raises(ValueError, match=words):
            nvm_gpu.Table.open(path, name="a")


def test_a_tensor_s_description_leads_to_its_bytes(folder):
    for number, info in enumerate(nvm_gpu.tensors(folder(SHARDS)).values()):
        assert (*info, info.nbytes) == ("int64", (), 8)
        assert np.fromfile(info.file, "i8", 1, offset=info.offset) == number
