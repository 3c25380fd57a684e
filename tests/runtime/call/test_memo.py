"""Which calls are of one kind."""

import torch

from fmhagen.runtime.call.memo import Memo, Prepared


def zeros(dtype=torch.bfloat16, strides=(8, 1), offset=0):
    return torch.zeros(128, dtype=dtype).as_strided((4, 8), strides, offset)


def counting(k):
    """A function of q that gives each kind of call its own number."""
    memo, numbers = Memo(), iter(range(1, 1000))

    def work_out(given, options):
        return Prepared(next(numbers))

    return lambda q, *options: memo.if_plain(work_out, {"q": q, "k": k}, options)


def test_kinds_of_one_shape_stay_apart_and_stay_warm():
    kinds = [
        zeros,
        lambda: zeros(torch.float16),
        lambda: zeros(strides=(16, 1)),
        lambda: zeros(offset=1),
        lambda: zeros().requires_grad_(),
    ]
    number = counting(zeros())
    assert [number(make()) for make in kinds * 2] == [1, 2, 3, 4, 5] * 2
    assert number(zeros(offset=8).fill_(1)) == 1
    assert [number(zeros(), option) for option in (1, True, 1.0, True)] == [6, 7, 8, 7]


def test_one_tensor_passed_twice_is_warm_too():
    number = counting(k := zeros())
    assert [number(q) for q in (zeros(), k, k, zeros(torch.float16))] == [1, 2, 2, 3]


def test_a_warm_kind_does_not_admit_what_is_not_plain():
    number = counting(zeros())
    assert number(zeros()) == 1
    assert number(torch._neg_view(zeros())) is None and number(zeros().to_sparse()) is None


def test_only_the_latest_kinds_of_one_shape_are_kept():
    number = counting(zeros())
    views = [torch.zeros(1024).as_strided((4, 8), (8 + step, 1)) for step in range(100)]
    assert [number(view) for view in views] == [*range(1, 101)]
    assert (number(views[-2]), number(views[0])) == (99, 101)
