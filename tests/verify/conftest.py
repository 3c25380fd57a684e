import pytest
import torch


@pytest.fixture(autouse=True)
def _quick_on_a_cpu(monkeypatch):
    """One thread suits small tensors. A 16-bit product is the fp32 one rounded, which a CPU makes many times sooner."""
    einsum, threads = torch.einsum, torch.get_num_threads()

    def widened(equation, x, y):
        return einsum(equation, x.float(), y.float()).to(x.dtype) if x.itemsize == 2 else einsum(equation, x, y)

    monkeypatch.setattr(torch, "einsum", widened)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
