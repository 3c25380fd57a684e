"""The rows of the benchmark, and who competes in each."""

from dataclasses import dataclass, replace

OURS, FA4, CUDNN, FFPA, GEMM = "fmhagen", "FlashAttention-4", "cuDNN", "FFPA", "cuBLAS GEMM"
HEAD_DIMS = (64, 128, 256, 512)
LENGTHS = (1024, 4096, 16384)


@dataclass(frozen=True)
class Row:
    head_dim: int
    causal: bool
    seq: int
    batch: int
    heads_q: int
    heads_kv: int
    dtype: str = "bf16"
    v_is_k: bool = False
    sustained: bool = False
    deterministic: bool = False  # of a backward pass

    @property
    def kernel(self) -> str:
        return "_".join([f"d{self.head_dim}", self.dtype, *["causal"] * self.causal, *["v_is_k"] * self.v_is_k])

    @property
    def spec(self) -> str:
        """What the row requires, and the order that `attention` takes. The planner's defaults get measured."""
        lines = ["arch: sm_90a", f"dtype: {self.dtype}", f"head_dim: {self.head_dim}", "schedule: {order: dynamic}"]
        return "\n".join([*lines, *["mask: causal"] * self.causal, *["operands: {v: k}"] * self.v_is_k, ""])

    @property
    def label(self) -> str:
        length = f"{self.seq // 1024}k" if self.seq % 1024 == 0 else str(self.seq)
        notes = {
            f"{self.heads_q}/{self.heads_kv} heads": self.heads_q != self.heads_kv,
            self.dtype: self.dtype != "bf16",
            "V is K": self.v_is_k,
            "sustained": self.sustained,
            "deterministic": self.deterministic,
        }
        shape = f"d{self.head_dim} {'causal' if self.causal else 'full'} {length}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])

    @property
    def peers(self) -> tuple[str, ...]:
        if self.v_is_k:
            return ()
        return (FFPA,) if self.head_dim > 256 else (FA4,) if self.deterministic else (FA4, CUDNN)


def _usual(head_dim: int, causal: bool, seq: int, dtype: str = "bf16", sustained: bool = False) -> Row:
    """32k tokens a batch, and heads x head_dim = 2048."""
    heads = 2048 // head_dim
    return Row(head_dim, causal, seq, 2**15 // seq, heads, heads, dtype, sustained=sustained)


GRID = [_usual(head_dim, causal, seq) for head_dim in HEAD_DIMS for causal in (False, True) for seq in LENGTHS]

# These show whether the tuning holds away from the grid.
EXTRAS = [
    Row(512, False, 4096, batch=1, heads_q=64, heads_kv=1, v_is_k=True),
    *(Row(128, causal, 4096, batch=8, heads_q=32, heads_kv=8) for causal in (False, True)),
    *(_usual(128, causal, 4096, dtype="fp16") for causal in (False, True)),
    *(_usual(128, causal, 3001) for causal in (False, True)),
    _usual(128, True, 4096, sustained=True),  # last, as it leaves the card hot
]

ROWS = GRID + EXTRAS

DETERMINISTIC = [replace(row, deterministic=True) for row in GRID if FA4 in row.peers]
BACKWARD_ROWS = GRID + DETERMINISTIC + EXTRAS
