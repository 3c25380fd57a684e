"""A pattern that the DSL once miscompiled in silence, under one pair of SMEM layouts of four (CUTLASS issue 2518).

C = A @ B.T at 16 x 16, where the operands come from SMEM through stride-0 views, and are multiplied as values and
reduced. `products` gets one result for each pair of layouts.
"""

import itertools

import cutlass
from cutlass import Float32, cute
from cutlass.memory import SmemAllocator

from fmhagen.runtime.store import trace

SIZE, BLOCK = 16, 4
LAYOUT_PAIRS = list(itertools.product([(SIZE, 1), (1, SIZE)], repeat=2))


@cute.kernel
def multiply(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, a_stride: cutlass.Constexpr, b_stride: cutlass.Constexpr):
    thread, _, _ = cute.arch.thread_idx()
    smem = SmemAllocator()
    sA = smem.allocate_tensor(Float32, cute.make_layout((SIZE, SIZE), stride=a_stride), 16)
    sB = smem.allocate_tensor(Float32, cute.make_layout((SIZE, SIZE), stride=b_stride), 16)
    for column in cutlass.range_constexpr(SIZE):
        sA[thread, column] = a[thread, column]
        sB[thread, column] = b[thread, column]
    cute.arch.sync_threads()

    cube = (SIZE, SIZE, SIZE)
    a_cube = cute.make_tensor(sA.iterator, cute.make_layout(cube, stride=(a_stride[0], 0, a_stride[1])))
    b_cube = cute.make_tensor(sB.iterator, cute.make_layout(cube, stride=(0, b_stride[0], b_stride[1])))
    place = (thread // BLOCK, thread % BLOCK)
    a_values = cute.local_tile(a_cube, (BLOCK, BLOCK, SIZE), (*place, 0)).load()
    b_values = cute.local_tile(b_cube, (BLOCK, BLOCK, SIZE), (*place, 0)).load()
    sums = (a_values * b_values).reduce(cute.ReductionOp.ADD, 0.0, (None, None, 1))
    cute.local_tile(c, (BLOCK, BLOCK), place).store(sums)


@cute.jit
def canary(a: cute.Tensor, b: cute.Tensor, products: cute.Tensor, stream):
    for index in cutlass.range_constexpr(len(LAYOUT_PAIRS)):
        kernel = multiply(a, b, products[index, None, None], *LAYOUT_PAIRS[index])
        kernel.launch(grid=(1, 1, 1), block=(SIZE, 1, 1), stream=stream)


def matrices(*shape):
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(Float32, shape, stride_order=order, assumed_align=16)


if __name__ == "__main__":
    square = (SIZE, SIZE)
    trace.export(canary, [matrices(*square), matrices(*square), matrices(4, *square), trace.current_stream()])
