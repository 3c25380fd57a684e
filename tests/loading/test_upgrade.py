"""A cache that an earlier version warmed still serves a host that may not compile."""

import hashlib
import json
import platform
import shutil

import pytest

import fmhagen
from fmhagen.codegen.emit.render import render
from fmhagen.loading import rendered, sources
from fmhagen.runtime import loader
from fmhagen.runtime.store import compiler
from tests.runtime.store.test_released_formats import SPEC
from tests.support import GOLDEN
from tests.support.machine import pretend_host

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def spec(monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "suitable_gpus", lambda target: {})
    pretend_host(monkeypatch, 13)
    monkeypatch.setattr(loader, "open_library", lambda library, function: library.read_text())
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    (tmp_path / "served.yaml").write_text(SPEC)
    return tmp_path / "served.yaml"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The cache as the first release left it. Never change this."""

    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(compiler, "dsl_version", lambda: "4.9.0")
    (cache := tmp_path / "cache").mkdir(mode=0o700)
    manifest = json.loads((GOLDEN / "bundle_format_1" / "manifest.json").read_text()) | {"specs": {}}
    (folder := cache / "v1-dsl-4.9.0-x86_64" / next(iter(manifest["kernels"]))).mkdir(parents=True)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "served-31f109ab3834.so").write_text("a library")
    text = next((GOLDEN / "bundle_format_1").glob("*.py")).read_text()
    key = sha256(f"f2656ae7a0243aadaa6ad404956db18dc364dedacb97eb7af2a55ee7e5264a3f{SPEC}")
    (cache / "modules").mkdir()
    (cache / "modules" / key).write_text(f"{sha256(key + text)}\n{text}")
    return folder


def test_the_first_releases_cache_serves_until_it_is_warmed_again(spec, released, monkeypatch):
    with pytest.warns(UserWarning, match="served in the cache is the kernel of another version of fmhagen"):
        assert fmhagen.load(spec).launch == "a library"
    for setting in "01":
        monkeypatch.setenv("FMHAGEN_NO_COMPILE", setting)
        assert fmhagen.load(spec).launch.startswith("library 1")


@pytest.mark.parametrize(
    "change",
    [
        lambda spec, folder, monkeypatch: spec.write_text(SPEC.replace("bf16", "fp16")),
        lambda spec, folder, monkeypatch: next(folder.glob("*.so")).write_text("damaged"),
        lambda spec, folder, monkeypatch: shutil.rmtree(folder),
        lambda spec, folder, monkeypatch: pretend_host(monkeypatch, 12),
        lambda spec, folder, monkeypatch: monkeypatch.setattr(compiler, "dsl_version", lambda: "4.9.1"),
    ],
    ids=["spec", "damage", "loss", "driver", "dsl"],
)
def test_an_earlier_kernel_that_does_not_fit_is_not_served(change, spec, released, monkeypatch):
    change(spec, released, monkeypatch)
    with pytest.raises(fmhagen.KernelError, match=r"does not hold served.*load it once with that unset"):
        fmhagen.load(spec)


def test_todays_cache_will_serve_the_next_version(spec, monkeypatch):
    with monkeypatch.context() as warming:
        warming.delenv("FMHAGEN_NO_COMPILE")
        old = fmhagen.load(spec).key
    monkeypatch.setattr(sources, "generator_digest", lambda: "a version that writes the same module")
    assert fmhagen.load(spec).key == old
    monkeypatch.setattr(sources, "generator_digest", lambda: "a version that writes another")
    monkeypatch.setattr(rendered, "render", lambda plan: render(plan) + "FASTER = True\n")
    with pytest.warns(UserWarning, match="another version of fmhagen"):
        assert fmhagen.load(spec).key == old
