"""TMA copies of plain bytes, for scratch that is laid out as SMEM is. A whole warp calls each."""

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..common.channel import Channel


def block_of(scratch: cute.Tensor, index: Int32) -> cute.Pointer:
    """Where a contiguous tensor's row starts, with all but its last dimension counted as one. It may be far."""
    start = scratch.iterator + Int64(index) * scratch.shape[-1]
    return cute.make_ptr(scratch.element_type, start.toint(), scratch.memspace, assumed_align=16)


def expect_bytes(channel: Channel, use: Uint32, count: Int32) -> None:
    channel.wait_empty(use)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(channel.full(use), count)


def load_bytes(target: cute.Pointer, source: cute.Pointer, count: Int32, barrier: cute.Pointer) -> None:
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{$r0}], [{$r1}], {$r2}, [{$r3}];"
    with cute.arch.elect_one():
        cute.arch.inline_ptx(copy, read_only_args=[target.toint(), source.toint(), Int32(count), barrier.toint()])


def store_bytes(target: cute.Pointer, source: cute.Pointer, count: Int32) -> None:
    copy = "cp.async.bulk.global.shared::cta.bulk_group [{$r0}], [{$r1}], {$r2};"
    with cute.arch.elect_one():
        cute.arch.inline_ptx(copy, read_only_args=[target.toint(), source.toint(), Int32(count)])


def add_floats(target: cute.Pointer, source: cute.Pointer, count: Int32) -> None:
    """`count` is in bytes. The additions are atomic, and done in L2."""
    copy = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{$r0}], [{$r1}], {$r2};"
    with cute.arch.elect_one():
        cute.arch.inline_ptx(copy, read_only_args=[target.toint(), source.toint(), Int32(count)])


def order_bulk_copies() -> None:
    """Between a counter and the copies that it guards, which go through another proxy than it does."""
    cute.arch.fence_proxy("async.global")
