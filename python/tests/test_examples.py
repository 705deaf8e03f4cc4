"""The examples, as their readers run them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["current", "released"])
def last_line(request):
    """Runs an example of this tree or of the last release, and returns its last line of output."""
    examples = EXAMPLES
    if request.param == "released":
        examples = Path(os.environ.get("NVM_TEST_RELEASED", "/nonexistent")) / "examples"
        if not examples.is_dir():
            pytest.skip("NVM_TEST_RELEASED does not name a tree of the last release")

    def run(example, *arguments, typed=""):
        command = [sys.executable, examples / example, *arguments]
        return subprocess.check_output(command, input=typed, text=True, timeout=180).splitlines()[
            -1
        ]

    return run


def test_gather(last_line, npy, data):
    indices = np.random.default_rng(0).integers(len(data), size=1000)
    assert last_line("gather.py", npy(data)) == f"sum: {float(data[indices].sum())}"


def test_raw_kernel(last_line, cupy, npy, data):
    path = npy(data)
    assert last_line("raw_kernel.py", path) == f"sum: {sum(path.read_bytes())}"


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_numba_kernel(last_line, cupy, npy, data):
    pytest.importorskip("numba_cuda")
    path = npy(data)
    assert last_line("numba_kernel.py", path) == f"sum: {sum(path.read_bytes())}"


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_torch_extension(last_line, torch, npy, data, tmp_path, monkeypatch):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    path = npy(data)
    assert last_line("torch_extension.py", path) == f"sum: {sum(path.read_bytes())}"


def test_load_into_transformers(last_line, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    wanted = model(torch.tensor([[5, 6, 7]])).logits[0, -1].topk(3).indices.tolist()
    assert last_line("load_transformers.py", tmp_path, "5", "6", "7") == f"next tokens: {wanted}"


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_triton_slots(last_line, npy, random, monkeypatch):
    pytest.importorskip("triton")
    if not pytest.importorskip("torch").cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    data = random.integers(100, size=(500, 37)).astype(np.float32)
    wanted = data[[499, 3, 3, 0]].sum(1).tolist()
    assert last_line("triton_slots.py", npy(data), "499", "3", "3", "0") == f"sums: {wanted}"


def test_graphsage(last_line):
    pytest.importorskip("torch_geometric")
    assert float(last_line("graphsage.py").removeprefix("accuracy: ")) > 0.9


def test_decode_graph(last_line, torch, npy, random):
    data = random.integers(1000, size=(500, 8))
    ids = np.arange(16)
    for _ in range(100):
        ids = data[ids].sum(1) % len(data)
    shards = [npy(part, f"{number}.npy") for number, part in enumerate(np.split(data, 5))]
    assert last_line("decode_graph.py", *shards) == f"ids: {ids.tolist()}"


def test_kv_blocks(last_line, tmp_path):
    pytest.importorskip("torch")
    assert last_line("kv_blocks.py", tmp_path / "blocks") == "restored 3 blocks: True"
    assert (tmp_path / "blocks").stat().st_size == 64 << 18


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_token_batches(last_line, tmp_path):
    pytest.importorskip("torch")
    # Each token follows from the one before, across the files' ends too, but only in their order.
    tokens = (np.arange(1100) % 13 * 5000).astype(np.uint16)
    for number, part in enumerate(np.split(tokens, 11)):
        part.tofile(tmp_path / f"tokens-{number}.bin")
    said = last_line("token_batches.py", tmp_path / "tokens-*.bin")
    assert float(said.removeprefix("loss: ")) < 0.01


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_train_embedding_resumes(last_line, tmp_path):
    pytest.importorskip("torch")
    whole, resumed = tmp_path / "whole.npy", tmp_path / "resumed.npy"
    last_line("train_embedding.py", resumed, "30")
    assert last_line("train_embedding.py", resumed, "70").startswith("step 70, loss")
    last_line("train_embedding.py", whole, "70")
    assert np.allclose(np.load(resumed), np.load(whole), atol=1e-5)

    command = [sys.executable, EXAMPLES / "train_embedding.py", whole, "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as killed:
        said = [killed.stdout.readline() for _ in range(3)]
        killed.kill()
    assert said[0] == "starting at step 70\n"
    assert float(said[2].removeprefix("step 150, loss ")) < 0.05
    assert np.load(whole)[-1, 0] in range(150, 1000000, 50)


@pytest.mark.parametrize("last_line", ["current"], indirect=True)
def test_chat(last_line, tmp_path):
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, eos_token_id=None)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(64)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(tmp_path)
    line = last_line("chat.py", tmp_path, "1MiB", typed="w5\nw6\n")
    assert re.fullmatch(r"\[[\d.]+ tokens a second, (9\d|100)% hits\]", line)
