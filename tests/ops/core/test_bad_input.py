import pytest
import torch

from fastpatch import BlockMeanPool, FastLayerNorm, FastRMSNorm, FastT5LayerNorm, ops

# Each takes x, a [2, 6, 4, 8] float tensor.
CASES = [
    (lambda x: FastT5LayerNorm(9, device=x.device)(x), ValueError, r"x: expected width 9.*\(2, 6, 4, 8\)"),
    (lambda x: FastRMSNorm(9, elementwise_affine=False)(x), ValueError, r"x: expected width 9.*\(2, 6, 4, 8\)"),
    (lambda x: FastLayerNorm((5, 8), device=x.device)(x), ValueError, r"x: expected.*\(5, 8\).*\(2, 6, 4, 8\)"),
    (lambda x: FastT5LayerNorm(8, device=x.device)(x.long()), TypeError, "x: expected dtype float16.*int64"),
    (lambda x: FastT5LayerNorm(8, device="meta")(x), ValueError, "weight: expected the device of x.*meta"),
    (lambda x: FastT5LayerNorm(8)(x.tolist()), TypeError, "x: expected a torch.Tensor, got list"),
    (lambda x: FastT5LayerNorm(0), ValueError, "hidden_size: expected.*got 0"),
    (lambda x: FastT5LayerNorm(8.0), TypeError, "hidden_size: expected an int, got float"),
    (lambda x: FastT5LayerNorm(8, eps=-1), ValueError, "eps: expected.*got -1"),
    (lambda x: FastT5LayerNorm(8, dtype=torch.int8), TypeError, "dtype: expected.*int8"),
    (lambda x: FastRMSNorm(8, rounding="gemma"), ValueError, "rounding: expected one of 'llama'.*'gemma'"),
    (lambda x: FastLayerNorm(()), ValueError, "normalized_shape: expected"),
    (lambda x: ops.rms_norm(x.sum()), ValueError, "x: expected at least one axis"),
    (lambda x: ops.rms_norm(x, x[0, 0]), ValueError, r"weight: expected one axis.*\(4, 8\)"),
    (lambda x: ops.rms_norm(x, 1e-6), TypeError, "weight: expected a torch.Tensor, got float"),
    (lambda x: ops.rms_norm(x, eps=float("nan")), ValueError, "eps: expected a finite number.*nan"),
    (lambda x: ops.layer_norm(x, None, x.new_ones(7)), ValueError, "x: expected width 7, like bias"),
    (lambda x: BlockMeanPool(0), ValueError, "block_size: expected.*got 0"),
    (lambda x: BlockMeanPool(True), TypeError, "block_size: expected an int, got bool"),
    (lambda x: BlockMeanPool(2**31), ValueError, "block_size: expected"),
    (lambda x: BlockMeanPool()(x[0]), ValueError, r"x: expected shape \[batch.*\(6, 4, 8\)"),
    (lambda x: BlockMeanPool()(x, x), ValueError, r"mean: expected shape \(2, 4, 8\).*\(2, 6, 4, 8\)"),
    (lambda x: BlockMeanPool()(x, x[:, 0].to("meta")), ValueError, "mean: expected the device of x.*meta"),
    (lambda x: BlockMeanPool()(x, mask=x[..., 0, 0]), TypeError, "mask: expected a bool.*float32"),
    (lambda x: BlockMeanPool()(x, mask=x[..., 0] > 0), ValueError, r"mask: expected shape \(2, 6\)"),
    (lambda x: ops.reduce(x, "mean", 0), ValueError, "op: expected one of 'sum'.*'mean'"),
    (lambda x: ops.reduce(x, "bitor", 0), TypeError, "x: expected an integer.*float32"),
    (lambda x: ops.reduce(x[:0], "max", 0), ValueError, "x: expected at least one element"),
    (lambda x: ops.reduce(x, "sum", 4), ValueError, "dim: expected an axis.*got 4"),
    (lambda x: ops.cumsum(x, None), TypeError, "dim: expected an int, got NoneType"),
    (lambda x: ops.cumsum(x, 0, "yes"), TypeError, "reverse: expected True or False, got 'yes'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES)
def test_the_error_names_the_cause_and_nothing_breaks(device, call, kind, message):
    x = torch.randn(2, 6, 4, 8, device=device)
    with pytest.raises(kind, match=message):
        call(x)
    torch.testing.assert_close(ops.rms_norm(x), torch.nn.functional.rms_norm(x, [8], eps=1e-6))


@pytest.mark.gpu
@pytest.mark.parametrize(("x_device", "weight_device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_weight_left_on_another_device(x_device, weight_device):
    with pytest.raises(ValueError, match=f"weight: expected the device of x, {x_device}.*got {weight_device}"):
        FastRMSNorm(8, device=weight_device)(torch.randn(2, 8, device=x_device))
