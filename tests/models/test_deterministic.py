"""What ptq asks of torch so that a GPU repeats its bits, and opens one context."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from support import randn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from ptq_cli.base.devices import torch_threads
from ptq_cli.models import uploads
from ptq_cli.models.attention import quick_attention

OFF, WARN, ERROR = range(3)


class Modes(TorchDispatchMode):
    """Notes torch's deterministic mode at each operation."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.setdefault(function.__name__.partition(".")[0], set()).add(torch.get_deterministic_debug_mode())
        return function(*args, **kwargs or {})


def attended(inputs):
    hidden = inputs.sin()
    for _ in range(2):
        hidden = scaled_dot_product_attention(hidden, hidden.cumsum(2), hidden.detach(), is_causal=True).tanh()
    return hidden.sum()


def test_fused_attention_is_strict_both_ways_and_nothing_else_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    inputs = randn(1, 2, 8, 16).requires_grad_()
    with torch_threads(1), Modes() as modes:
        with quick_attention("cuda:0", torch.float32):
            loss = attended(inputs)
        (found,) = torch.autograd.grad(loss, inputs)
    assert [each for name, each in modes.seen.items() if "attention" in name] == [{ERROR}, {ERROR}]
    assert [modes.seen[name] for name in ("cumsum", "cos", "tanh_backward")] == [{WARN}] * 3
    assert torch.get_deterministic_debug_mode() == OFF
    assert torch.equal(found, torch.autograd.grad(attended(inputs), inputs)[0])


def test_writing_text_takes_the_deterministic_cumsum():
    with quick_attention("cuda", torch.float32, is_writing=True):
        assert torch.get_deterministic_debug_mode() == WARN


@pytest.mark.gpu
def test_attentions_gradients_repeat_their_bits():
    inputs = randn(2, 8, 2048, 64).to("cuda", torch.bfloat16).requires_grad_()

    def once():
        with torch_threads(1):
            with quick_attention("cuda", inputs.dtype):
                loss = attended(inputs)
            return torch.autograd.grad(loss, inputs)[0]

    assert all(torch.equal(once(), once()) for _ in range(3))


def test_an_upload_thread_never_touches_another_gpu(monkeypatch):
    current, entered = threading.local(), []

    def stream(_):
        entered.append(getattr(current, "device", "cuda:0"))  # the device that torch goes back to
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(uploads, "gpu_memory", lambda _: 1000)
    monkeypatch.setattr(uploads, "_side_stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    (ahead := uploads.Uploads("cuda:3")).start(["a"], {}, lambda _: torch.ones(1))
    assert ahead.take("a", None) == 1 and entered == ["cuda:3"]
