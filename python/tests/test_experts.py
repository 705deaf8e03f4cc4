"""Models whose experts stay on their drive, with transformers' own as the oracles."""

import functools
import json
import os
import re
import threading

import pytest
from conftest import Backend, use_simulator

import nvm_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 12, "moe_intermediate_size": 48},
    "Mixtral": {"num_local_experts": 12},
    "Olmoe": {"num_experts": 12},
    "DeepseekV3": LATENT
    | {"n_routed_experts": 12, "moe_intermediate_size": 48, "first_k_dense_replace": 1}
    | {"n_group": 2, "topk_group": 1, "v_head_dim": 8},
    "GraniteMoe": {"num_local_experts": 12},
    "GptOss": {"num_local_experts": 12, "head_dim": 8},
}
TOKENS = torch.arange(40).view(2, 20) * 7 % 99


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    @functools.cache
    def save(family, dtype=torch.float32):
        config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family])
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter)
        model.save_pretrained(folder := tmp_path_factory.mktemp(family), max_shard_size="100KB")
        return folder

    return save


def acquire_and_wait(stack, ids, check):
    """PyTorch's work is not on the simulator's stream. The failure stays with the stack."""
    slots = nvm_gpu.Table.acquire(stack, ids, check=check)
    stack._drive.check()
    return slots


@pytest.fixture(params=["torch-cpu", "simulator", "torch-gpu"])
def device(request, transformers, monkeypatch):
    """On the simulator, the CPU's tensors take the ways of a GPU's."""
    if request.param == "simulator":
        use_simulator(monkeypatch)
        monkeypatch.setattr("nvm_gpu._experts._is_on_gpu", lambda _: True)
        monkeypatch.setattr(nvm_gpu.Stack, "acquire", acquire_and_wait)
    elif Backend(request.param).on_gpu:
        pytest.importorskip("accelerate")
        return "cuda"
    return "cpu"


def load(*arguments, **options):
    return nvm_gpu.transformers.from_pretrained(*arguments, **options)


def least_cache(folder):
    with pytest.raises(ValueError, match="cannot hold 2 experts") as refusal:
        load(folder, "cpu", cache=1)
    return int(re.search(r"the least is cache=(\d+)", str(refusal.value))[1])


def assert_same_logits(ours, theirs, tokens=TOKENS):
    with torch.no_grad():
        found, wanted = (it(tokens.to(it.device)).logits for it in (ours, theirs))
    tolerance = 1e-5 if found.dtype == torch.float32 else 0.05
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_logits_with_any_cache(transformers, saved, family, device):
    folder = saved(family)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    least, count = least_cache(folder), 24 if family == "DeepseekV3" else 36
    for cache, slots in [(least, 2), (least * count // 8, count // 4), ("auto", count)]:
        ours = load(folder, device, cache=cache)
        assert type(ours) is type(theirs)
        assert not any(".experts." in name for name in ours.state_dict())
        assert len(ours.expert_cache.slots["down_proj"]) == slots
        for tokens in (TOKENS, TOKENS[:1, :1]):
            assert_same_logits(ours, theirs, tokens)
        assert (ours.expert_cache.cache_counts().evictions > 0) == (slots < count)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("way", ["_is_capturing", "_MOST_GROUPS", None])
def test_bfloat16_files_in_each_way(transformers, saved, device, dtype, way, monkeypatch):
    folder = saved("GptOss", torch.bfloat16)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    ours = load(folder, device, cache=3 * least_cache(folder), dtype=dtype)
    if way:
        monkeypatch.setattr(f"nvm_gpu._experts.{way}", 4 if way.isupper() else lambda _: True)
    assert_same_logits(ours, theirs, TOKENS[:1, :5])
    ours.expert_cache.check()


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_generate_gives_the_same_tokens(transformers, saved, device, options):
    folder, prompt = saved("Qwen3Moe"), TOKENS[:1, :9].to(device)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    ours = load(folder, device, cache=5 * least_cache(folder))
    wanted = theirs.generate(prompt, max_new_tokens=12, do_sample=False)
    assert torch.equal(ours.generate(prompt, max_new_tokens=12, do_sample=False, **options), wanted)
    assert ours.expert_cache.cache_counts().hits > 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_failed_read_is_raised(transformers, saved, device, is_compiled):
    ours = load(saved("Mixtral"), device, cache="auto")
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    with torch.no_grad():
        tokens, experts = TOKENS[:1, :1].to(device), ours.model.layers[0].mlp.experts
        wanted = ours(tokens).logits
        torch.testing.assert_close(forward(tokens).logits, wanted)
        # Only the kernel can tell that these rows are not there.
        experts._first_row = 1000
        with pytest.raises(IndexError, match="out of range for 36 rows"):
            forward(tokens)
        experts._first_row = 0
        torch.testing.assert_close(forward(tokens).logits, wanted)


def test_a_checkpoint_that_is_truncated_later_gives_no_token(transformers, device, tmp_path):
    config = transformers.MixtralConfig(**SIZES, **FAMILIES["Mixtral"])
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    ours = load(tmp_path, device, cache="auto")
    os.truncate(tmp_path / "model.safetensors", 50_000)
    with pytest.raises(nvm_gpu.Error, match="model.safetensors"):
        ours.generate(TOKENS.to(device), max_new_tokens=2)


def test_threads_share_a_model(saved, device):
    ours, results = load(saved("Olmoe"), device, cache=2 * least_cache(saved("Olmoe"))), {}

    def run(number):
        with torch.no_grad():
            results[number] = ours(TOKENS[number % 2, None, :4].to(device)).logits

    threads = [threading.Thread(target=run, args=[number]) for number in range(2, 6)]
    run(0), run(1)
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(torch.allclose(results[n], results[n % 2], atol=1e-5) for n in range(2, 6))


def test_an_embedding_that_outweighs_the_rest_stays_on_the_drive(transformers, device, tmp_path):
    config = transformers.OlmoeConfig(**SIZES | FAMILIES["Olmoe"] | {"vocab_size": 9000})
    (theirs := transformers.OlmoeModel(config).eval()).save_pretrained(tmp_path)
    ours = load(tmp_path, device, cache="1MiB")
    assert "embed_tokens.weight" not in ours.state_dict()
    with torch.no_grad():
        found, wanted = (it(TOKENS.to(device))[0] for it in (ours, theirs.to(device)))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


def test_what_cannot_be_served_is_refused_by_name(transformers, saved, tmp_path):
    ours = load(saved("Mixtral"), "cpu", cache="1MiB")
    with pytest.raises(RuntimeError, match="have no gradients"):
        ours(TOKENS, labels=TOKENS).loss.backward()
    with pytest.raises(ValueError, match="cannot be saved"):
        ours.save_pretrained(tmp_path)
    with pytest.raises(nvm_gpu.UnsupportedError, match="does not go with device_map="):
        load(saved("Mixtral"), cache="1MiB", device_map="auto")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(nvm_gpu.UnsupportedError, match="LlamaForCausalLM: it has no experts"):
        load(tmp_path, "cpu", cache="1MiB")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(nvm_gpu.UnsupportedError, match="quantised with mxfp4"):
        load(tmp_path, "cpu", cache="1MiB")


def test_a_checkpoint_that_lacks_an_expert_is_refused(saved, tmp_path):
    tensors = nvm_gpu.torch.load_file(saved("Olmoe"))
    del tensors["model.layers.1.mlp.experts.4.up_proj.weight"]
    nvm_gpu.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((saved("Olmoe") / "config.json").read_text())
    with pytest.raises(ValueError, match="lacks a part of model.layers.1.mlp.experts.gate_up_proj"):
        load(tmp_path, "cpu", cache="1MiB")


def test_a_published_model_gives_the_same_greedy_tokens(transformers):
    if not os.environ.get("NVM_TEST_PUBLISHED"):
        pytest.skip("NVM_TEST_PUBLISHED=1 allows 3 GB of downloads")
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A mixture of", return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    wanted = theirs.generate(**prompt, max_new_tokens=40, do_sample=False)
    found = load(name, "cpu", cache="600MiB").generate(**prompt, max_new_tokens=40, do_sample=False)
    assert torch.equal(found, wanted)
