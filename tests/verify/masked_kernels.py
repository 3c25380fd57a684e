"""Stand-ins for kernels with masks."""

import yaml

from fmhagen.codegen.model.arguments import backward_arguments, forward_arguments
from fmhagen.codegen.model.attention import read_attention, read_differentiated
from fmhagen.codegen.spec.schema import Spec
from tests.support.fakes import interface


def interface_of(lines, direction="forward", **changes):
    """With the arguments that a spec of these lines declares, and small heads and tiles."""
    values = {"arch": "sm_90a", "dtype": "bf16", "head_dim": 16} | yaml.safe_load(lines)
    backward = direction == "backward"
    attention = (read_differentiated if backward else read_attention)(Spec.model_validate(values))
    declared = (backward_arguments if backward else forward_arguments)(attention)
    mask = attention.mask
    return interface(
        dtype=attention.dtype,
        head_dim_qk=attention.head_dim_qk,
        head_dim_v=attention.head_dim_v,
        mask={"left": mask.left, "right": mask.right, "align": mask.align},
        where=mask.where,
        softcap=attention.softcap,
        score=values.get("softmax", {}).get("score"),
        page=attention.page,
        direction=direction,
        arguments={each.name: (each.role, each.dtype, each.dims, each.access, each.group) for each in declared},
        **changes,
    )
