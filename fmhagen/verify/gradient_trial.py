"""The trial of a backward module. Its `out` and `lse` come from the forward kernel, or else from the reference.

They do so too beside a fixed maximum, as the module is then any softmax's, and meets logits that its forward cannot.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.tensors import gather
from fmhagen.runtime.interface import Interface
from fmhagen.verify import reference
from fmhagen.verify.autograd import Upstream
from fmhagen.verify.gradient_judge import RELATIVE_L2, Gradient, expected_gradients
from fmhagen.verify.inputs import Arguments, Inputs, keywords, lay_out, packed, unpacked
from fmhagen.verify.trial import Trial, View
from fmhagen.verify.visibility import chooses_keys

RESULTS = ("out", "lse", "d_out", "d_lse")
HEADROOM = 16  # between the largest gradient and the largest number of its type

Expected = Mapping[str, Gradient]
"""By the name of the input, shaped as its argument."""


class GradientTrial(Trial):
    """`interface` is that of the attention that is differentiated, with the backward module's tiles."""

    def __init__(self, kernel: BackwardKernel, forward: Kernel | None = None) -> None:
        super().__init__(kernel, _forward_of(kernel.interface, bool(forward and forward.interface.v_is_k)))
        self.kernel, self.forward = (
            self._watched(kernel),
            forward if forward and forward.interface.offset is None else None,
        )
        self.modes: tuple[bool, ...] = (
            (True,) if kernel.interface.deterministic else (False, True)
        )  # of `deterministic`
        if chooses_keys(kernel.interface):
            self.modes, self.repeats_bits = (False,), False
        self._bias = "d_attn_mask" in kernel.interface.outputs
        self._layouts = 0

    def lay_out(self, inputs: Inputs, view: View | None = None, **options: Any) -> Arguments:
        """With room for RESULTS, which `pose` fills. Every other layout has no d_lse."""
        arguments = super().lay_out(inputs, view, **options)
        batch, seq, heads, _ = shape = self.out_shape(arguments)
        self._layouts += 1
        for name in ["d_out"] if self.interface.pointwise else RESULTS[: 3 + self._layouts % 2]:
            if name.endswith("lse"):
                arguments[name] = torch.zeros((batch, heads, seq), device=self.device)
            else:
                arguments[name] = (view or torch.as_tensor)(inputs.q.new_zeros(shape))
        return arguments

    def upstream(self, inputs: Inputs) -> Upstream:
        shape = (*inputs.q.shape[:3], self.interface.head_dim_v)
        d_out, d_lse = self.normal(shape, inputs.q.dtype), self.normal(shape[:3], torch.float32)
        if inputs.part:
            d_out[:, ~inputs.judged], d_lse[:, ~inputs.judged] = 0, 0
        return Upstream(d_out, None if self.interface.pointwise else d_lse)

    def check(self, inputs: Inputs, note: str = "", arguments: Arguments | None = None, **options: Any) -> None:
        """`options` are ctas, scale and upstream."""
        upstream, arguments = options.pop("upstream", None), arguments or self.lay_out(inputs)
        expected = self.pose(inputs, arguments, options.get("scale"), upstream)
        self.judge(arguments, expected, self.label(inputs, note, options), options.get("ctas"), options.get("scale"))

    def pose(
        self, inputs: Inputs, arguments: Arguments, scale: float | None = None, upstream: Upstream | None = None
    ) -> Expected:
        """Fills in the RESULTS among the arguments. An `upstream` that is given decides whether d_lse is one."""
        scale = float(torch.tensor(self.interface.head_dim_qk**-0.5 if scale is None else scale, dtype=torch.float32))
        if upstream is None:
            drawn = self.upstream(inputs)
            upstream = drawn if "d_lse" in arguments else Upstream(drawn.d_out)
        results = {} if self.interface.pointwise else dict(zip(RESULTS, self._results(inputs, scale), strict=False))
        expected, upstream = self._within_reach(inputs, upstream, scale, results.get("lse"))
        if "out" in arguments and not results:  # d_out takes the view that a case has made for it
            arguments["d_out"] = arguments.pop("out")

        def placed(tensor: Tensor) -> Tensor:
            return packed(tensor, inputs.rows) if self.interface.varlen else tensor

        for name, tensor in [*results.items(), ("d_out", placed(upstream.d_out))]:
            arguments[name].copy_(tensor)
        if upstream.d_lse is None:
            arguments.pop("d_lse", None)
        else:
            arguments.setdefault("d_lse", torch.empty_like(arguments["lse"])).copy_(placed(upstream.d_lse).mT)
        return {name: self._as_argument(expected.pop(name), name, inputs, arguments) for name in list(expected)}

    def judge(
        self, arguments: Arguments, expected: Expected, label: str, ctas: int | None = None, scale: float | None = None
    ) -> None:
        """Runs the kernel in each of its modes."""
        label += ", with d_lse" * ("d_lse" in arguments)
        if self._bias:  # a bias's gradient is summed to its shape, and each score's is to be judged
            arguments = arguments | {"attn_mask": arguments["attn_mask"].expand_as(expected["attn_mask"].values)}
        for deterministic in self.modes:
            mode = label + ", deterministic" * deterministic
            with self.keeping_inputs():
                found = self.gradients(arguments, ctas, scale, deterministic)
                for name, gradient in expected.items():
                    error, miss = gradient.judge(f"d_{name}", found.pop(name))
                    self.worst_error = max(self.worst_error, error)
                    self.require(not miss, f"{mode}: {miss}")
                self.check_guards(mode)
        self.require(self.guards_hold(), f"{label}: memory around the inputs was written")

    def gradients(
        self,
        arguments: Arguments,
        ctas: int | None = None,
        scale: float | None = None,
        deterministic: bool | None = None,
    ) -> dict[str, Tensor]:
        """By the input's name, with a batch dimension even if it is packed. By default deterministic, if it can be."""
        declared = self.declared
        if "v" not in arguments:
            arguments = arguments | {"v": arguments["k"][..., : declared.head_dim_v]}
        kernel = self.kernel.limited_to(ctas) if ctas else self.kernel
        mode = self.modes[-1] if deterministic is None else deterministic
        found = kernel.call(gather(**keywords(arguments, declared)), scale, mode)
        return {
            name.removeprefix("d_"): found[key].unsqueeze(0) if declared.arguments[name].packed else found[key]
            for name, key in declared.gradients.items()
        }

    def call(self, arguments: Arguments, ctas: int | None = None, **options: Any) -> tuple[Tensor, ...]:
        return tuple(self.gradients(arguments, ctas, **options).values())

    def _results(self, inputs: Inputs, scale: float) -> tuple[Tensor, Tensor]:
        """The normalized output and the LSE, as a kernel lays them out."""
        if self.forward is None:
            out, lse = reference.attention(replace(inputs, part=None), self.interface, scale)
            return out, lse.where(~self._is_coarse(lse), lse + lse.abs() * 2.0**-20)  # so that no weight overflows
        interface = self.forward.interface
        passed = keywords(lay_out(inputs, interface), interface)
        result = self.forward(**passed, scale=scale, return_lse=interface.normalized)
        out, lse, *row_sum = (tensor.unsqueeze(0) if interface.varlen else tensor for tensor in result)
        for total in row_sum:  # of a Partial, in which `lse` is the row's maximum
            out, lse = out / total.masked_fill(total == 0, 1).mT.unsqueeze(3), lse + total.log()
        return out, lse

    def _within_reach(
        self, inputs: Inputs, upstream: Upstream, scale: float, lse: Tensor | None
    ) -> tuple[dict[str, Gradient], Upstream]:
        """Changes `upstream` where no backward that is given an fp32 LSE, and returns 16 bits, could be right.

        From a coarse LSE only weights of 0 and 1 can be rebuilt, and only if it is the forward kernel's own. Other
        such rows get no gradient. Gradients that would overflow are scaled down, as a loss scaler does.
        """
        expected, peak = expected_gradients(inputs, upstream, self.interface, scale, self._bias)
        dtype = inputs.q.dtype
        lost = torch.zeros_like(peak, dtype=torch.bool) if lse is None else self._lost_rows(inputs, lse, peak)
        excess = max(expected[name].extent for name in "qkv") * HEADROOM / torch.finfo(dtype).max
        if excess <= 1 and not lost.any():
            return expected, upstream
        factor = ~lost * 2.0 ** -math.ceil(math.log2(max(excess, 1)))
        d_out, d_lse = upstream
        upstream = Upstream((d_out * factor.unsqueeze(3)).to(dtype), None if d_lse is None else d_lse * factor)
        return expected_gradients(inputs, upstream, self.interface, scale, self._bias)[0], upstream

    def _lost_rows(self, inputs: Inputs, lse: Tensor, peak: Tensor) -> Tensor:
        lse = unpacked(lse.mT, inputs.row_counts) if self.interface.varlen else lse.mT
        if self.forward:
            return self._is_coarse(lse) & (peak < 1 - 2.0**-24)
        # Plain PyTorch gets a row of few weights exactly, which makes the limit on the largest error tighter.
        return self._is_coarse(lse.where(peak < 1 / 4, 8 * lse))

    def _is_coarse(self, lse: Tensor) -> Tensor:
        """Where one step of it in fp32 changes a weight by more than the limit."""
        steps = RELATIVE_L2[self.out_dtype] / torch.finfo(torch.float32).eps
        return lse.isfinite() & (lse.abs() >= 2.0 ** math.ceil(math.log2(steps)))

    def _as_argument(self, gradient: Gradient, name: str, inputs: Inputs, arguments: Arguments) -> Gradient:
        if self.declared.arguments[name].packed:
            return gradient.moved(lambda tensor: packed(tensor, inputs.rows if name == "q" else inputs.keys))
        spare = arguments["k"].shape[1] - inputs.k.shape[1]
        if spare and name == "attn_mask":
            return gradient.moved(lambda tensor: pad(tensor, (0, spare)))
        return gradient.moved(lambda tensor: with_rows(tensor, 0, spare)) if spare and name in "kv" else gradient


def with_rows(tensor: Tensor, before: int, after: int, value: float = 0) -> Tensor:
    """More of the second dimension."""
    return pad(tensor, (*(0, 0) * (tensor.dim() - 2), before, after), value=value)


def _forward_of(backward: Interface, v_is_k: bool) -> Interface:
    declared = backward.arguments
    inputs = {name: declared[name] for name in backward.inputs if name not in (*RESULTS, *"v" * v_is_k)}
    outputs = {name[2:]: declared[name]._replace(role="output") for name in ("d_out", "d_lse") if name in declared}
    shared = backward.model_dump(exclude={"direction", "deterministic", "sizes", "arguments"})
    return Interface(**shared, arguments=inputs | outputs)
