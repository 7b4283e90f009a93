import pytest

from support.host_training import TERMS, largest_gap, train_on_both

pytestmark = [pytest.mark.native, pytest.mark.cuda_host]


def test_training_on_the_cuda_kernels_follows_the_cpu_kernels():
    cpu, cuda, launches = train_on_both(["--data", "digits", "--tasks", "2", "--epochs", "4"])
    assert launches.count("products") > 40
    assert cuda["diagnostics"][-1]["manifold_gradient_norm"] > 1e-3
    assert cuda["diagnostics"][-1]["orthogonality_gradient_norm"] > 1e-4
    for term in TERMS:
        assert largest_gap(cpu, cuda, term) < 1e-3
    assert min(cuda["accuracy_matrix"][-1]) > 0.5
    assert cuda["accuracy_matrix"][-1] == pytest.approx(cpu["accuracy_matrix"][-1], abs=0.005)
