import pytest
import torch
from torch import nn

import perdure
from research.samples import HEADS, blobs


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_an_ordinary_module_that_any_optimiser_can_train(name):
    head, (x, y) = perdure.make_head(name, 8, 3, hidden=16, seed=0), blobs(30, 8, [0, 1, 2])
    for _ in range(40):
        head.zero_grad()
        nn.functional.cross_entropy(head(x.float()), y).backward()
        for parameter in head.parameters():
            parameter.data -= 0.2 * parameter.grad
    fresh = perdure.make_head(name, 8, 3, hidden=16)
    fresh.load_state_dict(head.state_dict())
    assert (fresh.eval()(x.float()).argmax(1) == y).float().mean() > 0.9


def test_lwn_has_no_weights_and_standardises_each_example():
    x = blobs(4, 50, [0, 1])[0] * 7 + 3
    expected = (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)
    torch.testing.assert_close(perdure.LWN()(x), expected, atol=1e-6, rtol=0)
    assert not list(perdure.LWN().parameters())


def test_masked_units_carry_their_input_and_get_no_gradient():
    layer = perdure.Highway(6, share=0.5, gate_features=0)
    nn.init.ones_(layer.transform.bias)
    h, logits = torch.full((1, 6), 0.01), torch.tensor([[5.0, -1, 4, 0, 3, 1]], requires_grad=True)
    output = layer(h, logits)
    output.sum().backward()
    is_kept = torch.tensor([True, False] * 3)
    assert torch.equal(output[0] != h[0], is_kept)
    assert torch.equal(logits.grad[0] != 0, is_kept)
    assert torch.equal(layer.transform.weight.grad.any(1), is_kept)


@pytest.mark.parametrize("with_numpy", [False, True])
def test_saturated_gates_are_ranked_by_their_logits(with_numpy):
    layer = perdure.Highway(4, share=0.5, gate_features=0)
    layer.ranks_with_numpy = with_numpy
    nn.init.ones_(layer.transform.bias)
    output = layer(torch.zeros(1, 4), torch.tensor([[20.0, 40, 30, 50]]))
    assert output.tolist() == [[0, 1, 0, 1]]


def test_heads_of_one_seed_share_the_weights_they_have_in_common():
    mlp, hcn = (perdure.make_head(name, 8, 3, hidden=5, seed=1) for name in ("mlp", "hcn"))
    assert torch.equal(mlp.entry.weight, hcn.entry.weight[:5])
    assert torch.equal(mlp.readout.weight, hcn.readout.weight)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("hnc", {}, "mlp, res, hcn, mhc:SHARE"),
        ("mlp+ln", {}, "lwn, bn, ebm"),
        ("mhc", {}, "share of units"),
        ("mhc:70", {}, "at most 1"),
        ("mhc:nan", {}, "at most 1"),
        ("exact", {}, "Choose from: mlp, res, hcn, mhc:SHARE. "),
        ("hcn", {"depth": 1}, "depth of at least 2"),
        ("hcn", {"gate_source": "hidden"}, "input, previous"),
        ("mlp", {"hidden": 0}, "at least 1"),
    ],
)
def test_a_mistaken_head_is_explained(name, settings, message):
    with pytest.raises(perdure.PerdureError, match=message):
        perdure.make_head(name, 4, 2, **settings)


def test_pytorchs_start_has_the_spread_of_its_own_linear_layers():
    head = perdure.make_head("hcn", 300, 200, hidden=400, init="pytorch", seed=0)
    for layer in (head.entry, head.layers[0].transform, head.readout):
        theirs = nn.Linear(*layer.weight.shape[::-1])
        for own in (layer.weight, layer.bias):
            assert own.abs().max().item() == pytest.approx(theirs.weight.max().item(), rel=0.05)
            assert own.std().item() == pytest.approx(theirs.weight.std().item(), rel=0.1)


@pytest.mark.parametrize("seeded", [False, True])
def test_dropout_zeroes_its_share_in_training_alone_and_keeps_the_mean(seeded):
    head = perdure.make_head("mlp", 8, 3, hidden=200, depth=1, dropout=0.25, seed=0)
    if seeded:
        head.seed_dropout([0], task=0)
    x = blobs(200, 8, [0, 1], dtype=torch.float32)[0]
    dropped, whole = head.features(x), head.eval().features(x)
    assert (dropped[whole > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(dropped[dropped > 0], whole[dropped > 0] / 0.75)


def test_one_layer_with_ebm_is_the_energy_of_li_et_al():
    head = perdure.make_head("mlp+ebm", 8, 3, hidden=16, depth=1, init="pytorch", seed=0)
    x = blobs(5, 8, [0, 1], dtype=torch.float32)[0]
    z, e = head.entry(x)[:, None], nn.functional.normalize(head.readout.embedding)
    torch.testing.assert_close(head(x), -torch.relu(z + z * e) @ head.readout.weight[0])
