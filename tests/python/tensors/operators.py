"""A custom operator in a module that the procs have not imported."""

import torch


@torch.library.custom_op("danaus_tests::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("only the kernel below is to run")


shift.register_kernel("cpu", lambda x: x + 1)
shift.register_fake(torch.empty_like)
