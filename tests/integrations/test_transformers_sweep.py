"""A sample of the sweep over model types, and proof that the sweep would see a fault."""

import os
import resource
import subprocess
import sys
import time

import pytest

from tests.support import ROOT

pytest.importorskip("transformers")

from fmhagen.integrations.transformers import backend, visible
from tools.sweep_transformers import isolation, stand_in
from tools.sweep_transformers.compare import Finding, Outcome, findings_of, worst

pytest_plugins = ["tests.support.doubles"]
pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),  # the models' own
    pytest.mark.usefixtures("loads"),
]

KINDS = {
    "mistral": "SAME",
    "modernbert": "SAME",
    "bart": "SAME",
    "whisper": "SAME",
    "vit": "SAME",
    "qwen2_vl": "SAME",
    "bloom": "REFUSED",
    "t5": "SAME",
    "deberta-v2": "UNUSED",
}


def test_a_sample():
    command = [sys.executable, "-m", "tools.sweep_transformers", *KINDS, "--sample", "5"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = dict(line.split("\t")[:2] for line in done.stdout.splitlines() if "\t" in line)
    assert {kind: outcomes[kind] for kind in KINDS} == KINDS
    assert len(outcomes) > len(KINDS)


@pytest.mark.parametrize(("kind", "band"), [("mllama_text_model", (None, 0)), ("diffusion_gemma", (7, 7))])
def test_it_sees_a_band_where_there_should_be_none(kind, band, monkeypatch):
    monkeypatch.setattr(backend, "_without_mask", lambda *_: visible.Visible(band))
    assert worst(list(findings_of(kind))).outcome is Outcome.WRONG


def test_it_sees_an_error_that_names_no_cause(monkeypatch):
    monkeypatch.setattr(backend, "_refuse_the_rest", lambda *_: {}["fmhagen"])
    assert worst(list(findings_of("vit"))).outcome is Outcome.OBSCURE


def test_agreement_does_not_count_where_a_wrong_mask_has_no_effect(monkeypatch):
    monkeypatch.setattr(stand_in, "_broken", lambda left, right: (left, right))
    assert worst(list(findings_of("vit"))).outcome is Outcome.BLIND


def test_it_outlives_a_crash_and_a_hang(monkeypatch):
    def findings(kind, at_stake):
        if kind == "hangs in eager":
            time.sleep(60)
        at_stake(Outcome.OBSCURE)
        if kind == "crashes in fmhagen":
            os._exit(1)
        yield Finding(Outcome.SAME, kind)

    monkeypatch.setattr(isolation, "findings_of", findings)
    monkeypatch.setattr(isolation, "MEMORY", resource.getrlimit(resource.RLIMIT_DATA)[1])
    results = isolation.sweep(["crashes in fmhagen", "hangs in eager", "works"], timeout=2)
    assert [worst(each).outcome for _, each in results] == [Outcome.OBSCURE, Outcome.UNBUILT, Outcome.SAME]
