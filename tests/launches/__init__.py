"""Every kernel variant on small, ragged inputs. Each file lists its `LAUNCHES`."""

import torch


def noise(*shape, dtype=torch.bfloat16):
    # Made on the CPU: the sanitizer slows each GPU kernel, torch's too.
    return torch.randn(shape).to(dtype).cuda().requires_grad_()


def both_ways(result):
    outputs = result if isinstance(result, tuple) else (result,)
    torch.autograd.backward(outputs, [output.detach() for output in outputs])
