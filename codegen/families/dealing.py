"""The board in SMEM on which one warp posts each tile to the other roles of a forward kernel."""

from ..model.allocator import Request
from ..model.attention import Attention
from ..model.warps import Channel, Party, Role

JOB_STAGES = 8  # enough for tiles of one step each to fill the rings


def dealing_channels(attention: Attention, dealer: Role, reading_warps: int, cluster: int) -> list[Channel]:
    """Where the dealer draws its jobs, `due` tells it when, and `ticket` passes them to the second CTA of a cluster."""
    one, readers = Party(dealer, "role"), Role("all", 0, reading_warps, 0, "")
    drawn = attention.order != "static"
    return [
        Channel("job", JOB_STAGES, one, Party(readers, "warp")),
        *[Channel("due", JOB_STAGES, one, one)] * drawn,
        *[Channel("ticket", 1, one, one)] * (drawn and cluster > 1),
    ]


def job_words(attention: Attention) -> int:
    """Room for a tile and its sequence."""
    return 12 + attention.listed + attention.pooled


def board_request(attention: Attention) -> Request:
    """The tiles that are posted, and a last word for a cluster's ticket."""
    return Request("board", 4 * (JOB_STAGES * job_words(attention) + 1), ("smem", "kv"), align=16)
