"""A small correct kernel on NVIDIA's own pipeline class, to show what the lints say about a ring of one slot.

One warp signals round after round through tcgen05.commit, the last time after its loop. A warpgroup waits for each
round, rewrites its TMEM columns with every wait and fence that the ISA asks for, and hands them back.
"""

import cutlass
from cutlass import Float32, Int32, cute, pipeline

from fmhagen.codegen.device.sm100 import tensor_memory as tm
from fmhagen.runtime.store import trace

STAGES = 1


@cute.kernel
def ping_pong(rounds: Int32):
    barriers = cute.arch.get_dyn_smem(cutlass.Int64, alignment=16)
    address = cute.recast_ptr(barriers + 2 * STAGES, dtype=Int32)
    warp = cute.arch.warp_idx()
    if warp == 4:
        cute.arch.alloc_tmem(32, address)
        cute.arch.relinquish_tmem_alloc_permit()
    one, warpgroup = (pipeline.CooperativeGroup(pipeline.Agent.Thread, threads) for threads in (1, 128))
    ring = pipeline.PipelineUmmaAsync.create(
        num_stages=STAGES, producer_group=one, consumer_group=warpgroup, barrier_storage=barriers
    )
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, address)
    if warp == 4:
        producer = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, STAGES)
        for _ in cutlass.range(rounds):
            ring.producer_acquire(producer)
            ring.producer_commit(producer)
            producer.advance()
        ring.producer_acquire(producer)
        ring.producer_commit(producer)
    else:
        consumer = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, STAGES)
        for _ in cutlass.range(rounds + 1):
            ring.consumer_wait(consumer)
            tm.fence_after_wait()
            values = tm.load_columns(tmem, 32)
            tm.wait_tmem_loads()
            tm.store_columns(values, tmem)
            tm.wait_tmem_stores()
            tm.fence_before_signal()
            ring.consumer_release(consumer)
            consumer.advance()
    cute.arch.sync_threads()
    if warp == 4:
        tm.fence_after_wait()
        cute.arch.dealloc_tmem(tmem, 32)


@cute.jit
def launch(rounds: Int32, stream):
    ping_pong(rounds).launch(grid=(1, 1, 1), block=(160, 1, 1), smem=64, stream=stream)


if __name__ == "__main__":
    trace.export(launch, [Int32(1), cute.runtime.make_fake_stream()])
