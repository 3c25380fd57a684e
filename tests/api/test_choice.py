"""Which schedule `attention` takes for a call, and what stands in for it where nothing may be compiled."""

import pytest
import torch
import yaml

import fmhagen
from tests.loading.test_serving import compilations  # noqa: F401
from tests.loading.test_training import compiled, use_bundle  # noqa: F401

DYNAMIC, PLANNED = ({"schedule": {"order": order}} for order in ("dynamic", "planned"))
SHORT, DECODE = DYNAMIC | {"tiler": {"q": 256}}, {"decode": True}
LENGTHS = torch.empty(8, dtype=torch.int32, device="meta")


def chosen(batch, queries, keys, head_dim=128, arch="sm_90a", cache=torch.bfloat16, **options):
    """32 heads on 8."""
    rows = (queries,) if "cu_seqlens_q" in options else (batch, queries)
    shapes = [(*rows, 32), (batch, keys, 8), (batch, keys, 8)]
    types = torch.bfloat16, cache, cache
    tensors = [
        torch.empty(*shape, head_dim, dtype=kind, device="meta") for shape, kind in zip(shapes, types, strict=True)
    ]
    values = yaml.safe_load(fmhagen.spec_for(*tensors, arch=arch, **options))
    return {key: values[key] for key in ("decode", "tiler", "schedule") if key in values}


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((8, 4096, 4096), {"causal": True}, DYNAMIC),
        ((8, 4, 4096), {}, DYNAMIC | DECODE),
        ((8, 5, 4096), {}, PLANNED),  # plain tiles would be nearly empty
        ((1, 128, 32768), {}, PLANNED),  # and these too few
        ((8, 5, 300), {}, DYNAMIC),  # planning would take longer than it saves
        ((8, 4096, 4096), {"num_splits": 1}, PLANNED),
        ((8, 1, 4096), {"seqlens_k": LENGTHS}, PLANNED),
        ((8, 4096, 4096), {"seqlens_k": LENGTHS}, PLANNED),
        ((7, 900, 4096), {"cu_seqlens_q": LENGTHS, "seqlens_k": LENGTHS[1:]}, PLANNED),
        ((8, 512, 512, 80), {"causal": True}, SHORT),
        ((8, 4096, 77, 40), {}, SHORT),
        ((8, 513, 513, 80), {}, DYNAMIC),
        ((8, 512, 512, 88), {}, DYNAMIC),
        ((8, 512, 512, 64), {"softcap": 30}, DYNAMIC),
        ((8, 512, 512, 64), {"window": 100}, DYNAMIC),
        ((8, 1, 4096), {"decode": False}, DYNAMIC),
        ((8, 900, 4096), {"decode": True, "seqlens_k": LENGTHS}, DYNAMIC | DECODE),
    ],
)
def test_hopper(sizes, options, expected):
    assert chosen(*sizes, **options) == expected


THIN, RAGGED = {"tiler": {"q": 16}}, {"cu_seqlens_q": LENGTHS, "seqlens_k": LENGTHS[1:]}


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((8, 1, 4096), {}, DYNAMIC | DECODE | THIN),
        ((8, 8, 4096, 512), {"seqlens_k": LENGTHS}, PLANNED | THIN),
        ((8, 9, 4096), {"seqlens_k": LENGTHS}, PLANNED),
        ((7, 14, 4096), RAGGED, PLANNED | THIN),
        ((7, 15, 4096), RAGGED, PLANNED),  # the nine left over may be one sequence's
        ((7, 7, 4096), RAGGED | {"num_splits": 2}, PLANNED),  # whose bits must be those of any other batch
        ((8, 1, 4096), {"where": "k_pos > 3"}, DYNAMIC | DECODE | {"tiler": {"q": 64}}),
        ((8, 1, 4096), {"dropout_p": 0.1, "seqlens_k": LENGTHS}, PLANNED),
        ((8, 5, 300), {}, DYNAMIC),
        ((8, 512, 512, 64), {}, DYNAMIC),
    ],
)
def test_few_rows_read_an_fp8_cache_in_tiles_of_16(sizes, options, expected):
    assert chosen(*sizes, cache=torch.float8_e4m3fn, **options) == expected
    assert chosen(*sizes, cache=torch.float8_e4m3fn, arch="sm_100a", **options).get("tiler") != THIN["tiler"]


@pytest.mark.parametrize("recorded", [1, 40])
def test_fp8_decodes_and_prefills_stand_in_for_each_other(recorded, compiled, tmp_path, monkeypatch):  # noqa: F811
    k, v = (torch.zeros(1, 50, 2, 64, dtype=torch.float8_e4m3fn) for _ in "kv")
    queries = {rows: torch.zeros(1, rows, 2, 64, dtype=torch.bfloat16) for rows in (1, 40)}
    lengths = {"seqlens_k": torch.tensor([45], dtype=torch.int32)}
    specs = {rows: fmhagen.spec_for(q, k, v, arch="sm_90a", **lengths) for rows, q in queries.items()}
    assert specs[1] != specs[40]
    (tmp_path / "one.yaml").write_text(specs[recorded])
    use_bundle(monkeypatch, tmp_path / "kernels", tmp_path / "one.yaml")
    assert [fmhagen.attention(q, k, v, **lengths).shape[1] for q in queries.values()] == [1, 40]
    assert compiled == ["one"]


@pytest.mark.parametrize("arch", ["sm_100a", "B300"])
def test_on_blackwell_a_step_of_mostly_decodes_takes_tiles_of_64_rows(arch):
    assert chosen(8, 4, 300, 64, arch, seqlens_k=LENGTHS) == PLANNED | {"tiler": {"q": 64}}
    assert chosen(8, 4, 300, 64, "H100", seqlens_k=LENGTHS) == PLANNED


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize(
    ("queries", "options"), [(4, {}), (5, {}), (9, {"num_splits": 2}), (5, {"seqlens_k": LENGTHS})]
)
def test_blackwell_otherwise_gets_hoppers_schedules(arch, queries, options):
    assert chosen(8, queries, 300, 64, arch, **options) == chosen(8, queries, 300, 64, "sm_90a", **options)


@pytest.mark.parametrize(
    ("queries", "options", "lines"),
    [
        (9, {}, ""),
        (1, {}, "decode: true"),
        (9, {"num_splits": 2}, "decode: true"),
        (1, {"seqlens_k": torch.tensor([5], dtype=torch.int32)}, "cache: padded\ndecode: true"),
        (9, {"seqlens_k": torch.tensor([5], dtype=torch.int32)}, "cache: padded"),
    ],
)
def test_a_bundle_with_only_the_static_kernel_still_serves(queries, options, lines, compiled, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "old.yaml").write_text(f"arch: sm_90a\ndtype: bf16\nhead_dim: 64\nsoftmax: {{lse: false}}\n{lines}\n")
    use_bundle(monkeypatch, tmp_path / "kernels", tmp_path / "old.yaml")
    q, k, v = (torch.zeros(1, rows, 2, 64, dtype=torch.bfloat16) for rows in (queries, 9, 9))
    assert fmhagen.attention(q, k, v, **options).shape == q.shape
    assert compiled == ["old"]


@pytest.mark.parametrize("recorded", range(3))
def test_a_bundle_recorded_at_one_length_serves_the_others(recorded, compiled, tmp_path, monkeypatch):  # noqa: F811
    lengths = [(9, 9), (600, 600), (9, 5000)]
    calls = [[torch.zeros(1, rows, 2, 64, dtype=torch.bfloat16) for rows in (q, k, k)] for q, k in lengths]
    specs = [fmhagen.spec_for(*call, arch="sm_90a") for call in calls]
    assert len(set(specs)) == 3
    (tmp_path / "one.yaml").write_text(specs[recorded])
    use_bundle(monkeypatch, tmp_path / "kernels", tmp_path / "one.yaml")
    assert [fmhagen.attention(*call).shape for call in calls] == [q.shape for q, _, _ in calls]
    assert compiled == ["one"]
