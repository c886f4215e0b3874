"""The CUDA probe's PyTorch code for Apex's kernels, against plain autograd."""

import pytest

torch = pytest.importorskip("torch")
apex = pytest.importorskip("memtwin.probes.cuda.apex")
pytestmark = pytest.mark.probe


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weights_gradient_is_added_to_what_was_there(monkeypatch, dtype):
    monkeypatch.setattr(apex, "SCRATCH_BYTES", 32)
    input, grad_output, main_grad = random(3, 2, 8).to(dtype), random(3, 2, 5).to(dtype), random(5, 8)
    expected = main_grad + torch.einsum("sbo,sbi->oi", grad_output, input)
    apex.accumulate_weight_gradient(input, grad_output, main_grad)
    torch.testing.assert_close(main_grad, expected)


def test_softmax_and_its_gradient():
    scores, mask = random(2, 6, 6), torch.ones(6, 6, dtype=torch.bool).triu(1)
    leaf, grad = scores.clone().requires_grad_(), scores.cos()
    probs = (leaf * 0.5).masked_fill(mask, -torch.inf).softmax(-1)
    probs.backward(grad)
    torch.testing.assert_close(apex.causal_softmax(scores, 0.5), probs)
    torch.testing.assert_close(apex.masked_softmax(scores, mask, 0.5), probs)
    torch.testing.assert_close(apex.softmax_gradient(grad, probs.detach(), 0.5), leaf.grad)
