import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ktbench.models import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True, scope="module")
def on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "onednn_is_faster", lambda: True)
        yield


def twins(bias=True):
    torch.manual_seed(0)
    ours, plain = linear.Linear(128, 136, bias), nn.Linear(128, 136, bias)
    plain.load_state_dict(ours.state_dict())
    return ours, plain


@given(shape=st.lists(st.integers(1, 5), max_size=3), bias=st.booleans(), frozen=st.booleans())
def test_outputs_and_gradients_equal_torchs(shape, bias, frozen):
    layers, results = twins(bias), []
    x = torch.randn(128, *shape).movedim(0, -1).requires_grad_()
    for layer in layers:
        output = layer.requires_grad_(not frozen)(x)
        assert ("OneDnn" in output.grad_fn.name()) == (layer is layers[0])
        wanted = [x] if frozen else [x, *layer.parameters()]
        results.append((output, torch.autograd.grad(output.relu_().sin().sum(), wanted)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_second_derivatives_equal_torchs():
    layers, results = twins(), []
    x = torch.randn(3, 4, 128, requires_grad=True)
    for layer in layers:
        wanted = [x, *layer.parameters()]
        slopes = torch.autograd.grad(layer(x).sin().mean(), wanted, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in slopes), wanted))
    torch.testing.assert_close(*results, atol=1e-8, rtol=1e-3)


def test_other_precisions_are_left_to_torch():
    ours, plain = twins()
    x = torch.randn(3, 128)
    with torch.autocast("cpu"):
        assert torch.equal(ours(x), plain(x))
    assert torch.equal(ours.double()(x.double()), plain.double()(x.double()))
