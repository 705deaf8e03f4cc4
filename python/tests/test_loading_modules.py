"""`load_model` and `save_model`, with `load_state_dict` as the oracle."""

import copy

import pytest

import nvm_gpu

torch = pytest.importorskip("torch")
nn, ours = torch.nn, nvm_gpu.torch


@pytest.fixture
def saved(tmp_path):
    def save(tensors):
        ours.save_file(dict(tensors), tmp_path / "file")
        return tmp_path / "file"

    torch.manual_seed(0)
    return save


class Scaled(nn.Linear):
    scale = 1.0

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = float(state)


class Fused(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = torch.cat([state.pop(prefix + it) for it in "qk"])
        super()._load_from_state_dict(state, prefix, *rest)


class SavedInHalf(nn.Linear):
    def state_dict(self, *arguments, **options):
        return {name: it.half() for name, it in super().state_dict(*arguments, **options).items()}


class Doubling(nn.Linear):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({name: 2 * it for name, it in state.items()}, strict)


def with_post_hook():
    layer = nn.Linear(2, 2, bias=False)
    layer.register_load_state_dict_post_hook(lambda it, _: setattr(it, "scale", it.weight.sum()))
    return layer


def with_views():
    layer = nn.Module()
    whole = torch.zeros(4)
    layer.register_buffer("whole", whole)
    layer.register_buffer("part", whole[1:3])
    return layer


MODULES = {
    "extra state": (lambda: Scaled(2, 2, bias=False), {"weight": (2, 2), "_extra_state": ()}),
    "fused": (lambda: Fused(2, 2, bias=False), {"q": (1, 2), "k": (1, 2)}),
    "copies": (lambda: SavedInHalf(2, 2, bias=False), {"weight": (2, 2)}),
    "own load_state_dict": (lambda: Doubling(2, 2, bias=False), {"weight": (2, 2)}),
    "post hook": (with_post_hook, {"weight": (2, 2)}),
    "old weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)),
        {"weight_g": (2, 1), "weight_v": (2, 2)},
    ),
    "no counter": (lambda: nn.BatchNorm1d(3, affine=False), {"running_mean": 3, "running_var": 3}),
    "lazy": (lambda: nn.LazyLinear(2, bias=False), {"weight": (2, 5)}),
    "scalar": (lambda: nn.ParameterDict({"s": torch.tensor(0.0)}), {"s": 1}),
    "overlap": (with_views, {"whole": 4, "part": 2}),
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_s_own_way_to_load(saved, kind, is_nested):
    make, shapes = MODULES[kind]
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    models = [make(), make()]
    if is_nested:
        state = {f"1.{name}": it for name, it in state.items()} | {"0.weight": torch.randn(1)}
        models = [nn.Sequential(nn.PReLU(), it) for it in models]
    assert ours.load_model(models[0], saved(state)) == ([], [])
    models[1].load_state_dict(state)
    torch.testing.assert_close(*(it.state_dict() for it in models), rtol=0, atol=0)
    assert len({repr(getattr([*it.modules()][-1], "scale", 0)) for it in models}) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_model_under_fsdp(saved, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group, trained, x = torch.distributed, nn.Linear(4, 4), torch.ones(1, 4)
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
        assert ours.load_model(model, saved(trained.state_dict())) == ([], [])
        assert torch.equal(model(x), trained(x))
    finally:
        group.destroy_process_group()


def tied():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_must_agree_in_the_file(saved):
    model, weight = tied(), torch.full((4, 2), torch.nan)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        RuntimeError, match="0.weight and 1.weight are tied in the model, but differ"
    ):
        ours.load_model(model, saved({"0.weight": weight, "1.weight": torch.ones(4, 2)}), False)
    torch.testing.assert_close(model.state_dict(), before)
    assert ours.load_model(model, saved({"0.weight": weight, "1.weight": weight})) == ([], [])
    assert model[1].weight.isnan().all()


def test_save_model_leaves_out_what_another_tensor_has(tmp_path):
    theirs = pytest.importorskip("safetensors.torch")
    models = [nn.Sequential(tied(), with_views()) for _ in range(3)]
    models[0][1].whole.normal_()
    ours.save_model(models[0], tmp_path / "file", {"step": "1"})
    listed = nvm_gpu.tensors(tmp_path / "file")
    assert set(listed) == {"0.0.weight", "1.whole"}
    assert listed.metadata == {"step": "1", "0.1.weight": "0.0.weight", "1.part": "1.whole"}
    for load, model in zip([ours.load_model, theirs.load_model], models[1:], strict=True):
        load(model, tmp_path / "file")
        torch.testing.assert_close(model.state_dict(), models[0].state_dict())


def test_what_stays_on_the_meta_device_is_named(saved):
    trained, x = nn.LSTM(2, 2), torch.ones(1, 2)
    model = nn.LSTM(2, 2, device="meta")
    model.register_buffer("positions", torch.arange(4, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="still on the meta device: positions") as warned:
        assert ours.load_model(model, saved(trained.state_dict())) == (["positions"], [])
    assert warned[0].filename == __file__
    assert torch.equal(model(x)[0], trained(x)[0])


@pytest.mark.parametrize(("whose", "prefix"), [("file", "_orig_mod."), ("model", "0.")])
def test_a_long_list_is_cut_short_and_a_prefix_is_pointed_out(saved, whose, prefix):
    model = nn.ModuleDict({f"layer{number}": nn.Linear(2, 2) for number in range(200)})
    state = {prefix * (whose == "file") + name: it for name, it in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=f"{whose}'s names have the prefix '{prefix}'") as raised:
        ours.load_model(model if whose == "file" else nn.Sequential(model), saved(state))
    assert "and 392 more" in str(raised.value)
    assert len(str(raised.value)) < 700


def test_an_embedding_follows_its_model_s_dtype(npy, random):
    model = nn.Sequential(ours.Embedding(npy(random.random((5, 4), "f4"))), nn.Linear(4, 2))
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert model.to(dtype).cpu()(torch.tensor([1])).dtype == dtype
