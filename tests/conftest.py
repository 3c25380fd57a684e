import functools
import pickle

import filelock
import pytest

from fmhagen.loading.sources import module_of
from fmhagen.runtime.store.compiler import compile_module


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite golden files and generated docs")


@pytest.fixture
def golden(request):
    """`golden(path, text)` holds a file to what the code makes now. With --update-goldens it writes the file."""

    def compare(path, text):
        if request.config.getoption("--update-goldens"):
            path.write_text(text, encoding="utf-8")
        assert path.read_text(encoding="utf-8") == text, "if the change is meant, run pytest with --update-goldens"

    return compare


@pytest.fixture
def spec_folder(tmp_path, monkeypatch):
    """An empty `specs`, in a new working folder."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "specs").mkdir()
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_arch() is None:
        pytest.skip("needs a Hopper or Blackwell GPU, and torch finds neither")


@functools.cache
def gpu_arch():
    import torch

    if not torch.cuda.is_available():
        return None
    return {(9, 0): "sm_90a", (10, 0): "sm_100a"}.get(torch.cuda.get_device_capability())


@pytest.fixture(scope="session")
def arch():
    """The architecture of the GPU, for tests marked `gpu`."""
    return gpu_arch()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for the whole run, which xdist's workers share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if base.name.startswith("popen-gw") else base


@pytest.fixture(autouse=True)
def _own_environment(request, monkeypatch, shared_folder):
    """No test touches the user's cache, and only GPU tests see the user's bundle."""
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(shared_folder / "cache"))
    monkeypatch.delenv("FMHAGEN_ARCH", raising=False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("FMHAGEN_BUNDLE", raising=False)


@pytest.fixture(scope="session")
def compiled(shared_folder):
    """`compiled(spec)` is the Build of a shipped name or a path, for its real target. Each is compiled once a run."""

    def build_of(spec):
        module = module_of(spec)
        workdir = shared_folder / f"build-{module.digest[:16]}"
        workdir.mkdir(exist_ok=True)
        record = workdir / "build.pickle"
        with filelock.FileLock(workdir / "lock"):
            if not record.exists():
                record.write_bytes(pickle.dumps(compile_module(module, workdir)))
        return pickle.loads(record.read_bytes())

    return build_of
