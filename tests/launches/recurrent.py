import math

import recurrent_cases as cases
import torch

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.recurrent.convolution import ConvolutionStep, convolution_step
from fastpatch.ops.recurrent.delta_rule import DeltaRule, HeadNorm, delta_rule
from fastpatch.ops.recurrent.state_space import StateSpace, state_space
from fastpatch.ops.recurrent.text_convolution import text_convolution
from launches import both_ways


def recurrences():
    for dtype in torch.bfloat16, torch.float32:
        for taps in 1, 8:
            x, *others = cases.convolution("cuda", dtype, taps=taps)
            out = convolution_step(x, *others, True)
            ConvolutionStep(x, *others, False, out, x, x, torch.empty_like(out)).run()
        for tokens, key_size, value_size in (1, 128, 128), (1, 20, 36), (11, 96, 68):
            inputs = cases.delta_rule("cuda", dtype, tokens=tokens, key_size=key_size, value_size=value_size)
            out, _ = delta_rule(*inputs)
            if tokens == 1:
                norm = HeadNorm(inputs[2], out.new_ones(value_size), torch.empty_like(out), 1e-6, 0.0, SILU)
                DeltaRule(*inputs, out, inputs[-1], (out.new_ones(4), out.new_ones(4)), True, norm).run()
        for tokens, head_size, state_size in (1, 64, 128), (1, 7, 20), (19, 7, 20), (9, 33, 132):
            inputs = cases.state_space("cuda", dtype, tokens=tokens, head_size=head_size, state_size=state_size)
            out, _ = state_space(*inputs, 0.0, math.inf, dtype)
            if tokens == 1:
                StateSpace(*inputs, 0.0, math.inf, out, inputs[-1], True, inputs[0], torch.empty_like(out)).run()


def whole_texts():
    for sizes in (2, 70, 1, 2, 24, 72), (1, 128, 1, 1, 128, 128), (34, 65, 2, 4, 8, 8):
        *inputs, state = (x.requires_grad_() for x in cases.delta_rule("cuda", torch.bfloat16, *sizes))
        both_ways(delta_rule(*inputs, state if sizes[0] > 1 else None))
    for dtype, taps in (torch.bfloat16, 4), (torch.float32, 3):
        inputs = (x.requires_grad_() for x in cases.text_convolution("cuda", dtype, taps=taps))
        both_ways(text_convolution(*inputs, True))


LAUNCHES = [whole_texts, recurrences]
