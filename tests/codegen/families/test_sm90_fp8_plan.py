"""What Hopper's planners choose for FP8: the family, and the type of each product."""

import itertools

import pytest

from fmhagen.codegen.emit.render import render
from fmhagen.codegen.model.hardware import REGISTERS
from tests.codegen.families.test_sm90_plan import code, plan, program

CACHE, THROUGHOUT = {"kv_dtype": "e4m3"}, {"kv_dtype": "e4m3", "q_dtype": "e4m3"}
THIN = CACHE | {"decode": True, "tiler": {"q": 16}}
SERVING = {"batch": "varlen", "cache": "paged", "mask": "causal", "schedule": {"order": "planned"}}


@pytest.mark.parametrize("kind", [CACHE, THROUGHOUT])
@pytest.mark.parametrize(
    "work", [{}, {"decode": True}, SERVING, SERVING | {"tiler": {"q": 16, "page": 64}}, {"mask": {"indices": True}}]
)
def test_every_head_dim_has_a_plan_within_the_registers(kind, work):
    pairs = [*((n, n) for n in range(16, 513, 16)), *itertools.permutations((16, 128, 256, 512), 2)]
    shapes = [{"head_dim": {"qk": qk, "v": v}} for qk, v in pairs]
    for shape in [*shapes, {"head_dim": {"qk": 576, "v": 512}, "operands": {"v": "k"}}]:
        assert sum(role.threads * role.registers for role in plan(**kind, **work, **shape).roles) <= REGISTERS


@pytest.mark.parametrize(
    ("keys", "family"),
    [
        ({"decode": True}, "sm90_thin"),
        ({"decode": True, "head_dim": 512}, "sm90_thin"),
        ({"decode": True, "tiler": {"q": 64}}, "sm90"),
        ({"decode": True, "tiler": {"kv": 128}, "smem": {"kv": {"stages": 4}}}, "sm90_thin"),
        ({"decode": True, "softmax": {"offset": 3}}, "sm90"),
        ({"mask": {"indices": True}, "head_dim": 512}, "sm90_wide"),
        (SERVING, "sm90"),
        (SERVING | {"tiler": {"q": 16}}, "sm90_thin"),
    ],
)
def test_a_decode_takes_tiles_of_16_rows_unless_the_spec_rules_them_out(keys, family):
    assert program(**CACHE | {"head_dim": 128} | keys).family == family


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (CACHE | {"head_dim": 128}, "fp16 fp16"),
        (THIN | {"head_dim": 512}, "fp16 fp16"),
        (CACHE | {"head_dim": 256}, "bf16 bf16"),
        (CACHE | {"head_dim": 128, "operands": {"q": "smem"}}, "bf16 bf16"),
        (CACHE | {"head_dim": 128, "softmax": {"rescale_threshold": 9}}, "bf16 bf16"),
        (CACHE | {"head_dim": 128, "softmax": {"offset": 3}}, "bf16 bf16"),
        (THROUGHOUT | {"head_dim": 192}, "e4m3 fp16"),
        (THROUGHOUT | {"head_dim": 208}, "e4m3 e4m3"),
        (THROUGHOUT | SERVING | {"head_dim": 256, "softmax": {"softcap": 50}}, "e4m3 e4m3"),
        (THROUGHOUT | {"head_dim": 256, "tiler": {"kv": 64}}, "e4m3 fp16"),
        (THROUGHOUT | {"head_dim": 256, "mask": {"left": 511, "right": 0}}, "e4m3 fp16"),
        (THROUGHOUT | {"head_dim": 256, "softmax": {"rescale_threshold": 8}}, "e4m3 fp16"),
        (THROUGHOUT | {"head_dim": 256, "softmax": {"dropout": True}}, "e4m3 fp16"),
        (THROUGHOUT | {"head_dim": 256, "softmax": {"offset": 3}}, "e4m3 bf16"),
        (THROUGHOUT | {"head_dim": 512}, "fp16 fp16"),
    ],
)
def test_the_types_of_the_two_products(keys, expected):
    found = plan(**keys)
    assert ["e4m3" if is_fp8 else found.operand_dtype for is_fp8 in (found.fp8_qk, found.fp8_pv)] == expected.split()
    assert found.rescale_threshold <= {"e4m3": 0, "fp16": 8, "bf16": 32}[expected.split()[1]]


@pytest.mark.parametrize("keys", [{"head_dim": 128}, {"head_dim": 256}, {"head_dim": 512}, THIN | {"head_dim": 128}])
def test_each_type_changes_the_code(keys):
    assert len({code(**keys | kind) for kind in (CACHE, {"kv_dtype": "e5m2"}, THROUGHOUT)}) == 3


@pytest.mark.parametrize("keys", [THROUGHOUT | {"head_dim": 256}, CACHE | {"head_dim": 512}, THIN | {"head_dim": 512}])
def test_no_line_is_too_long(keys):
    features = {"softmax": {"sink": True, "softcap": 30}, "cache": "paged", "mask": "causal"}
    assert max(map(len, render(program(**keys, **features)).splitlines())) <= 120
