"""Random arguments for the recurrent ops, laid out as layers have them: as parts of wider tensors."""

import torch


def _parts(batch, tokens, widths, device, dtype):
    """They start one value in, and so are not aligned."""
    return torch.randn(batch, tokens, 1 + sum(widths)).to(device, dtype).split([1, *widths], -1)[1:]


def convolution(device, dtype, batch=3, channels=200, taps=4):
    """x, state, weight and bias."""
    x = _parts(batch, 1, [channels], device, dtype)[0].mT
    shapes = (batch, channels, taps), (channels, taps), (channels,)
    return [x, *(torch.randn(shape).to(device, dtype) for shape in shapes)]


def text_convolution(device, dtype, batch=2, tokens=70, channels=516, taps=4):
    """x, weight and bias."""
    return [*_parts(batch, tokens, [channels], device, dtype), *convolution(device, dtype, 1, channels, taps)[2:]]


def delta_rule(device, dtype, batch=2, tokens=1, key_heads=2, heads=4, key_size=128, value_size=128):
    """q, k, v, decay, beta and state."""
    widths = [key_heads * key_size] * 2 + [heads * value_size, heads, heads]
    q, k, v, decay, beta = _parts(batch, tokens, widths, device, dtype)
    heads_of = [x.unflatten(2, (count, -1)) for x, count in ((q, key_heads), (k, key_heads), (v, heads))]
    state = torch.randn(batch, heads, key_size, value_size).to(device)
    return [*heads_of, -0.2 * decay.float().abs(), beta.sigmoid(), state]


def state_space(device, dtype, batch=2, tokens=1, groups=2, heads=4, head_size=64, state_size=128):
    """x, step, b, c, rate, step_bias, skip and state."""
    x, step, b, c = _parts(batch, tokens, [heads * head_size, heads] + [groups * state_size] * 2, device, dtype)
    rate, step_bias, skip = torch.randn(3, heads).to(device)
    state = torch.randn(batch, heads, head_size, state_size).to(device)
    b, c = (t.unflatten(2, (groups, -1)) for t in (b, c))
    return [x.unflatten(2, (heads, -1)), step, b, c, -0.2 * rate.exp(), step_bias.to(dtype), skip.to(dtype), state]
