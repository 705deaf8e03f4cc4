"""`from_pretrained`, with transformers' own as the oracle."""

import os

import pytest
from conftest import Backend

import nvm_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

PUBLISHED = [
    "openai-community/gpt2",
    "google/flan-t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/wav2vec2-base-960h",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(params=["torch-cpu", "torch-gpu"])
def device(request):
    if not Backend(request.param).on_gpu:
        return "cpu"
    pytest.importorskip("accelerate")
    return "cuda"


def assert_same_model(name, device, monkeypatch, **options):
    loads, load = [], nvm_gpu._native.load
    monkeypatch.setattr(nvm_gpu._native, "load", lambda *it: loads.append(1) or load(*it))
    torch.manual_seed(0)
    ours = nvm_gpu.transformers.from_pretrained(name, device, **options)
    count = len(loads)
    torch.manual_seed(0)
    theirs = type(ours).from_pretrained(name, **options).to(device)
    assert len(loads) == count > 0
    inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=device)}
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if ours.main_input_name == "input_values":
        inputs = {"input_values": torch.linspace(-1, 1, 4000, device=device)[None]}
    with torch.no_grad():
        assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])
    return ours


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}], ids=str)
def test_experts_are_fused_as_transformers_does(
    transformers, device, tmp_path, monkeypatch, options
):
    sizes = {
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 2,
        "vocab_size": 99,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=12, num_experts_per_tok=2)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path, max_shard_size="50KB")
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in nvm_gpu.tensors(tmp_path)
    model = assert_same_model(tmp_path, device, monkeypatch, **options)
    assert type(model) is transformers.Qwen3MoeForCausalLM
    base = nvm_gpu.transformers.from_pretrained(
        tmp_path, device, model_class=transformers.AutoModel
    )
    assert type(base) is transformers.Qwen3MoeModel


def test_tensors_are_read_ahead_within_the_model_s_size(tmp_path, monkeypatch):
    from nvm_gpu import _read_ahead

    tensors = {
        f"{number:02}": torch.full((100,), number, dtype=torch.uint8) for number in range(40)
    }
    wanted = [name for name in tensors if not "10" <= name < "30" and name != "39"]
    nvm_gpu.torch.save_file(tensors, tmp_path / "model.safetensors")
    monkeypatch.setattr(_read_ahead, "_BATCH_BYTES", 1600)
    loads, load = [], nvm_gpu._native.load
    monkeypatch.setattr(nvm_gpu._native, "load", lambda *it: loads.append(len(it[1])) or load(*it))
    with nvm_gpu.safe_open(tmp_path, "pt") as file:
        batches = _read_ahead.ReadAhead(
            {it: file.get_slice(it) for it in tensors}, 100 * len(wanted)
        )
        slices = batches.slices()
        for count, name in enumerate(wanted, 1):
            assert torch.equal(slices[name][...], tensors[name])
            assert count + len(batches._kept) <= len(wanted)
        assert loads == [16, 3, 6]
        assert torch.equal(slices["12"][...], tensors["12"])
        assert torch.equal(slices["39"][5:9], tensors["39"][5:9])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_the_same_outputs(transformers, device, name, monkeypatch):
    if not os.environ.get("NVM_TEST_PUBLISHED"):
        pytest.skip("NVM_TEST_PUBLISHED=1 allows 2 GB of downloads")
    assert_same_model(name, device, monkeypatch)
