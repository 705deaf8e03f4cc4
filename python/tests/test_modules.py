"""nvm_gpu.torch and nvm_gpu.pyg. On the simulator, PyTorch's CPU tensors take a GPU's way."""

import copy
import os
import pickle

import numpy as np
import pytest
from conftest import Backend, run_program, use_simulator

import nvm_gpu
from nvm_gpu import Table

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("safetensors.torch")
ours = nvm_gpu.torch

PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "timm/resnet18.a1_in1k",
]


@pytest.fixture(params=["torch-cpu", "torch-gpu", "simulator"])
def device(request, monkeypatch):
    if request.param == "simulator":
        use_simulator(monkeypatch)
    return "cuda" if Backend(request.param).on_gpu else "cpu"


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        both = [it.detach().reshape(-1).view(torch.uint8).cpu() for it in (found[name], tensor)]
        assert torch.equal(*both), name


def test_every_dtype_both_ways(device, tmp_path):
    kinds = [getattr(torch, it.name, None) for it in nvm_gpu._dtypes.ALL if it.safetensors_name]
    tensors = {str(it): torch.randint(2, (3, 16), dtype=torch.uint8).view(it) for it in kinds if it}
    tensors |= {
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "large": torch.randn(999, 301),
    }
    theirs.save_file(tensors, tmp_path / "file")
    loaded = ours.load_file(tmp_path / "file", device)
    assert_same(loaded, tensors)
    assert {it.device.type for it in loaded.values()} == {device}
    loaded["large"] = torch.nn.Parameter(loaded["large"].T)
    ours.save_file({**loaded, "host": torch.ones(3)}, tmp_path / "file", {"format": "pt"})
    assert_same(theirs.load_file(tmp_path / "file"), {**loaded, "host": torch.ones(3)})
    packed = torch.float4_e2m1fn_x2
    rows = Table.open(tmp_path / "file", name=str(packed)).gather(torch.tensor([2], device=device))
    assert_same({"": rows}, {"": tensors[str(packed)][2:]})


def network():
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    )
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def saved(tmp_path):
    model = network()
    model(torch.arange(9))
    theirs.save_model(model, tmp_path / "model.safetensors")
    return model.state_dict()


def test_a_model_is_filled_in_place(device, tmp_path, saved):
    model, calls = network().to(device), []
    places = [it.data_ptr() for it in model.parameters()]
    assert ours.load_model(model, tmp_path, progress=lambda *it: calls.append(it)) == ([], [])
    assert_same(model.state_dict(), saved)
    assert [it.data_ptr() for it in model.parameters()] == places
    assert calls[-1][0] == calls[-1][1] > 0


def test_a_model_of_another_dtype_or_on_the_meta_device(device, tmp_path, saved):
    model = network().to(device).half()
    ours.load_model(model, tmp_path)
    assert torch.equal(model[2].weight.cpu(), saved["2.weight"].half())
    with torch.device("meta"):
        model = network()
    ours.load_model(model, tmp_path, device=device)
    assert_same(model.state_dict(), saved)
    assert model[2].weight is model[0].weight
    assert model[0].weight.requires_grad


def test_a_model_that_does_not_fit_is_left_alone(tmp_path, saved):
    model = network()
    model[1] = torch.nn.Linear(8, 8)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        RuntimeError, match=r"1.weight has the shape \(8,\), .*model lacks .*1.running_mean"
    ):
        ours.load_model(model, tmp_path)
    assert_same(model.state_dict(), before)
    model[1] = torch.nn.Identity()
    model.append(torch.nn.PReLU())
    missing, unexpected = ours.load_model(model, tmp_path, strict=False)
    assert (missing, len(unexpected)) == (["3.weight"], 5)


def test_loading_takes_no_second_copy(tmp_path):
    Backend("torch-gpu")
    model = torch.nn.Linear(4096, 4096, device="cuda")
    ours.save_file(model.state_dict(), tmp_path / "file")
    torch.cuda.reset_peak_memory_stats()
    ours.load_model(model, tmp_path / "file")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_tensors_whose_allocations_touch(tmp_path):
    Backend("torch-gpu")
    tensors = {f"{number:02}": torch.full((5 << 20,), float(number)) for number in range(8)}
    model = torch.nn.ParameterDict({name: torch.empty(5 << 20, device="cuda") for name in tensors})
    # The first leaves the others' steps astride their ends.
    ours.save_file({"0": torch.ones(3), **tensors}, tmp_path / "file")
    model["0"] = torch.empty(3, device="cuda")
    ours.load_model(model, tmp_path / "file")
    assert_same({name: model[name] for name in tensors}, tensors)


def test_a_parameter_as_the_output(device, npy, random):
    data = random.standard_normal((5, 4), "f4")
    weight, drive = torch.nn.Linear(4, 5, device=device).weight, nvm_gpu.open(npy(data))
    assert drive.read_into(weight, 128) is weight
    assert np.array_equal(weight.detach().cpu(), data)
    Table.open(drive).gather([4, 3, 2, 1, 0], weight)
    assert np.array_equal(weight.detach().cpu(), data[::-1])
    with pytest.raises(BufferError, match="gradient"):
        drive.read_into(weight * 2, 128)


def test_an_embedding_is_frozen_and_can_be_copied(device, tmp_path, saved):
    embedding = ours.Embedding(tmp_path, name="0.weight", padding_index=-1)
    model = torch.nn.Sequential(embedding, torch.nn.Linear(embedding.embedding_dim, 1)).to(device)
    ids = torch.tensor([[3, 49], [-1, 3]], device=device)
    wanted = saved["0.weight"].to(device)[ids] * (ids >= 0)[..., None]
    for one in (embedding, copy.deepcopy(embedding), pickle.loads(pickle.dumps(embedding))):
        assert torch.equal(one(ids), wanted)
    model(ids).sum().backward()
    assert (len(model.state_dict()), model[1].bias.grad.item()) == (2, 4)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rows = embedding(ids)
        graph.replay()
        assert torch.equal(rows, wanted)
    assert torch.equal(torch.compile(embedding, fullgraph=True, backend="aot_eager")(ids), wanted)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_writes_and_ranges_in_a_compiled_function(device, tmp_path):
    drive = nvm_gpu.Drive.create(tmp_path / "file", 16)
    table = Table.open(drive, dtype="uint8", shape=(4, 4))

    def step(ids, rows):
        table.scatter(ids, rows * 2)
        return table[ids - 4] + drive.read_ranges(ids * 4, 4).view(2, 4)

    rows = torch.arange(8, dtype=torch.uint8, device=device).view(2, 4)
    compiled = torch.compile(step, backend="aot_eager")
    for ids in ([1, 3], [2, 0]):
        assert torch.equal(compiled(torch.tensor(ids, device=device), rows), rows * 4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_table_is_a_data_set_for_forked_workers(npy, data):
    table = Table.open(npy(data))
    table[0]
    loader = torch.utils.data.DataLoader(
        table, 64, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert np.array_equal(torch.cat(list(loader)), data)


def test_a_feature_store(device, npy, data):
    pytest.importorskip("torch_geometric")
    table, rows = Table.open(npy(data), writable=True), torch.from_numpy(data).to(device)
    store = nvm_gpu.pyg.FeatureStore({("paper", "x"): table, "y": np.arange(300)}, device=device)
    for index in (torch.tensor([7, 1]), np.array([2]), slice(5, 9), 4):
        assert torch.equal(store.get_tensor("paper", "x", index), rows[index])
        assert store.get_tensor_size("paper", "x", index) == rows[index].shape
    assert torch.equal(store["paper", "x", None], rows)
    assert store.get_tensor(None, "y", [9]).tolist() == [9]
    store.update_tensor(rows[:1], "paper", "x", [5])
    assert np.array_equal(table[5], data[0])
    assert store.remove_tensor(None, "y", None)
    assert [(it.group_name, it.attr_name) for it in store.get_all_tensor_attrs()] == [
        ("paper", "x")
    ]
    labels = torch.arange(3)
    store.put_tensor(labels, None, "y", [0, 1, 2])
    store.update_tensor(labels + 1, None, "y", [0, 1, 2])
    assert (store[None, "y", None].tolist(), labels.tolist()) == ([1, 2, 3], [0, 1, 2])


def published(name):
    if not os.environ.get("NVM_TEST_PUBLISHED"):
        pytest.skip("NVM_TEST_PUBLISHED=1 allows 700 MB of downloads")
    hub = pytest.importorskip("huggingface_hub")
    hub.hf_hub_download(name, "config.json")
    return os.path.dirname(hub.hf_hub_download(name, "model.safetensors"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_equals_safetensors(device, name, tmp_path):
    folder = published(name)
    loaded = ours.load_file(folder, device)
    assert_same(loaded, theirs.load_file(f"{folder}/model.safetensors"))
    ours.save_file(loaded, tmp_path / "copy")
    assert_same(theirs.load_file(tmp_path / "copy"), loaded)


def test_a_published_model_gives_the_same_logits(device):
    folder, transformers = published("distilbert/distilgpt2"), pytest.importorskip("transformers")
    wanted = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    model = transformers.AutoModelForCausalLM.from_config(wanted.config).to(device).eval()
    assert ours.load_model(model, folder, strict=False)[0] == []
    ids = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)
    assert torch.equal(model(ids).logits, wanted(ids).logits)


@pytest.mark.parametrize("call", ["gather", "read_into", "read_ranges"])
def test_autograd_knows_of_a_write_over_a_tensor_that_it_saved(device, npy, data, call):
    drive = nvm_gpu.open(npy(data.astype(np.float32)))
    weight = torch.ones(2, 100, device=device, requires_grad=True)
    saved, ids = torch.ones(2, 100, device=device), torch.arange(2, device=device)
    loss = (weight * saved).sum()
    {
        "gather": lambda: nvm_gpu.Table.open(drive).gather(ids, out=saved),
        "read_into": lambda: drive.read_into(saved),
        "read_ranges": lambda: drive.read_ranges(ids, 4, saved),
    }[call]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_a_dozen_tables_compile_whole(device, npy, data):
    torch.compiler.reset()
    ids = torch.arange(2, device=device)
    for number in range(12):
        embedding = nvm_gpu.torch.Embedding(npy(data[number:], f"{number}.npy"))
        rows = torch.compile(embedding, fullgraph=True, backend="aot_eager")(ids)
        assert np.array_equal(rows.cpu().numpy(), data[number:][:2])


LOAD_EXPORTED = """
import sys, torch, nvm_gpu.torch
others = [nvm_gpu.Table.open(sys.argv[2]) for _ in range(500)]
torch.export.load(sys.argv[1]).module()(torch.arange(2))
"""


@pytest.mark.slow
def test_an_exported_program_reads_no_table_of_another_process(npy, data, tmp_path):
    embedding, ids = nvm_gpu.torch.Embedding(npy(data)), torch.arange(2)
    program = torch.export.export(embedding, (ids,), strict=True)
    assert np.array_equal(program.module()(ids).numpy(), data[:2])
    torch.export.save(program, tmp_path / "program.pt2")
    ended = run_program(LOAD_EXPORTED, tmp_path / "program.pt2", npy(-data, "other.npy"))
    assert "or was another process's" in ended.stderr
