import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_npu.npu import make_graphed_callables

from torch_npu import npu


def randn(*shape, grad=False):
    return torch.randn(*shape, device="npu", requires_grad=grad)


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.GELU(), nn.Linear(8, 8)).npu()


def loss_of(prediction, target):
    return (prediction - target).square().mean()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_training_equals_eager(autocast, set_to_none):
    def precision():
        return torch.autocast("npu", torch.bfloat16, enabled=autocast, cache_enabled=False)

    def train(first, second, loss):
        torch.manual_seed(1)
        parameters = [*first.parameters(), *second.parameters()]
        optimizer, losses = torch.optim.SGD(parameters, lr=0.1), []
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            for _ in range(2):  # gradients accumulate
                with precision():
                    value = loss(second(first(randn(4, 8))), randn(4, 8))
                value.backward()
                losses.append(value.item())
            optimizer.step()
        return losses, parameters

    eager = block(), block(), loss_of
    hidden = randn(4, 8, grad=True)
    with precision():
        samples = (randn(4, 8),), (hidden,), (hidden, randn(4, 8))
        graphed = make_graphed_callables(copy.deepcopy(eager), samples)
    assert_close(train(*graphed), train(*eager))


def test_python_runs_only_in_the_warm_up_and_the_capture():
    calls = []

    def function(x):
        calls.append((npu.is_current_stream_capturing(), npu.current_stream().stream_id != 0))
        return x.sin()

    sample, x = randn(4, grad=True), randn(4, grad=True)
    y = make_graphed_callables(function, (sample,), num_warmup_iters=2)(x)
    y.sum().backward()
    assert calls == [(False, True), (False, True), (True, True)]
    assert_close((y, x.grad, sample), (x.sin(), x.cos(), x))


def test_pytrees_keep_their_structure():
    def function(inputs, scale):
        a, b = inputs["a"], inputs["b"]
        return {"both": [a * b, (a + scale,)], "best": a.argmax(), "fixed": b * 2, "none": None}

    graphed = make_graphed_callables(
        function, ({"a": randn(4, grad=True), "b": randn(4)}, randn(1))
    )
    args = {"b": randn(4), "a": randn(4, grad=True)}, randn(1)
    actual, expected = graphed(*args), function(*args)
    assert_close(actual, expected)
    assert not actual["fixed"].requires_grad
    actual["both"][0].sum().backward()  # the other result gets no gradient
    assert_close(args[0]["a"].grad, args[0]["b"])


def test_a_module_falls_back_when_its_mode_changes():
    module, x = block(), randn(5, 8)
    eager = copy.deepcopy(module)
    assert make_graphed_callables(module, (randn(4, 8),)) is module
    assert_close(module.eval()(input=x), eager.eval()(x))
    with pytest.raises(RuntimeError, match="sample's shape"):
        module.train()(x)


def test_no_backward_is_needed_without_gradients():
    module, x = nn.Linear(8, 8).npu().requires_grad_(False), randn(4, 8)
    expected = module(x)
    y = make_graphed_callables(module, (randn(4, 8),), num_warmup_iters=0)(x)
    assert_close(y, expected)
    assert not y.requires_grad


def test_a_live_eager_pass_does_not_pull_in_the_default_stream():
    module, hooked = nn.Linear(8, 8).npu(), []
    module.weight.register_hook(hooked.append)
    hidden = module(randn(4, 8))  # its autograd nodes belong to the default stream
    x = randn(4, 8)
    make_graphed_callables(module, (hidden,))(x).sum().backward()
    assert_close(hooked, [x.sum(0).expand(8, 8)])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.hidden_reference = [self.first.bias]

    def forward(self, x):
        return self.second(self.first(x)) * self.hidden_reference[0]


@pytest.mark.parametrize("make", [Tied, lambda: nn.BatchNorm1d(8), lambda: nn.GRU(8, 8)])
def test_gradients_reach_every_parameter(make):
    eager, x = make().npu(), randn(4, 8)
    graphed = make_graphed_callables(copy.deepcopy(eager), (randn(4, 8),))
    for module in (eager, graphed):
        module(x)[0].sin().sum().backward()
    assert_close(*([each.grad for each in module.parameters()] for module in (graphed, eager)))


def test_unused_inputs():
    def function(x, unused):
        return x * 2

    x, unused = randn(4, grad=True), randn(4, grad=True)
    with pytest.raises(RuntimeError, match=r"input 1 of function.*allow_unused_input=True"):
        make_graphed_callables(function, (x, unused))
    make_graphed_callables(function, (x, unused), allow_unused_input=True)(
        x, unused
    ).sum().backward()
    assert x.grad.tolist() == [2] * 4
    assert unused.grad is None


def test_arguments_may_share_memory_with_samples():
    a, b = randn(3, 3), randn(3, 3)
    graphed = make_graphed_callables(torch.sub, (a, b))
    for args in [(a, b), (b, a), (a.t(), b)]:
        expected = torch.sub(*args)
        assert_close(graphed(*args), expected)
    x, y = randn(3, 3), randn(3, 3)
    assert_close(make_graphed_callables(torch.sub, (a, a))(x, y), x - y)


def test_a_pool_can_be_shared():
    x, pool, other = randn(4), npu.graph_pool_handle(), npu.NPUGraph()
    with npu.graph(other, pool):
        address = x.sin().data_ptr()
    assert make_graphed_callables(torch.cos, (x,), pool=pool)(x).data_ptr() == address
    assert make_graphed_callables(torch.cos, (x,))(x).data_ptr() != address


def test_the_samples_choose_the_device():
    sample, x = (torch.randn(4, device="npu:1", requires_grad=True) for _ in range(2))
    make_graphed_callables(torch.sin, (sample,))(x).sum().backward()
    assert_close(x.grad, x.cos())


def test_each_call_has_one_backward_pass():
    graphed, x = make_graphed_callables(torch.sin, (randn(4, grad=True),)), randn(4, grad=True)
    stale, fresh = graphed(x).sum(), graphed(x).sum()
    with pytest.raises(RuntimeError, match="have been overwritten"):
        stale.backward()
    fresh.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="have been overwritten"):
        fresh.backward()
    (grad,) = torch.autograd.grad(graphed(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


def test_calls_must_match_the_samples():
    graphed = make_graphed_callables(torch.sin, (randn(4),))
    for args, message in [
        ((randn(1),), "sample's shape"),
        ((3,), "sample's shape"),
        ((randn(4), randn(4)), "laid out like its sample_args"),
        ((randn(4, grad=True),), "its sample did not"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            graphed(*args)
    with pytest.raises(TypeError, match="no keywords"):
        graphed(input=randn(4))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_hooks_are_refused_before_and_run_after(kind):
    module, calls = nn.Linear(8, 8).npu(), []
    register = getattr(module, f"register_{kind}_hook")
    with register(print), pytest.raises(RuntimeError, match="must not have hooks"):
        make_graphed_callables(module, (randn(4, 8),))
    make_graphed_callables(module, (randn(4, 8, grad=True),))
    register(lambda *_: calls.append(kind))
    module(randn(4, 8, grad=True)).sum().backward()
    assert calls == [kind]


def test_refusals():
    x, module = randn(4, 8), nn.Linear(8, 8).npu()
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="cache_enabled=False"):
        make_graphed_callables(module, (x,))
    for other in (2, None, torch.tensor(2.0)):
        with pytest.raises(RuntimeError, match="must contain only Tensors"):
            make_graphed_callables(torch.mul, (x, other))
    with pytest.raises(TypeError, match="must be a tuple"):
        make_graphed_callables(module, x)
    with pytest.raises(RuntimeError, match="each of its 2 callables, but got 1"):
        make_graphed_callables((module, torch.sin), ((x,),))
    with pytest.raises(RuntimeError, match="Pass what it trains as an argument"):
        make_graphed_callables(lambda x: module(x), (x,))
    module.register_buffer("trained", randn(1, grad=True))
    with pytest.raises(RuntimeError, match="the buffer trained of Linear"):
        make_graphed_callables(module, (x,))


def test_a_failed_capture_leaves_modules_as_they_were():
    module = nn.Sequential(nn.Linear(8, 8)).npu()
    module[0].register_forward_hook(lambda _module, _args, y: y * y.sum().item())
    weight = module[0].weight
    with pytest.raises(RuntimeError, match="not permitted"):
        make_graphed_callables(module, (randn(4, 8),))
    assert module[0].weight is weight
    assert module(randn(5, 8)).shape == (5, 8)
