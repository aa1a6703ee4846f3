"""A gated MLP whose two projections are the halves of one linear layer becomes one product too, on half-weights."""

from torch import Tensor

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.linear.linear import weight_limit
from fastpatch.programs.patterns.linear.products import Products
from fastpatch.programs.symbolic.lines import Value


def _half(x: Value, is_second: bool) -> Value:
    rows = x.shape[0] // 2
    return x._replace(name=f"{x.name}[{rows}:]" if is_second else f"{x.name}[:{rows}]", shape=(rows, *x.shape[1:]))


def apply(products: Products) -> None:
    editor = products.editor
    for product in products.bare():
        whole, weight, bias = product.results[0], product.weights[0], product.biases[0]
        if not (reader := products.only_reader(product, "mlp")) or editor.readers_of(whole) != [reader[0]]:
            continue
        chunking, chunk = reader
        if chunk.function is not Tensor.chunk or (*chunk.args[1:], *chunk.kwargs.values()) != (2, -1):
            continue
        line, *others = map(editor.only_reader, chunk.results)
        if not (line and others == [line] and line.call and line.call.function is gated_activation):
            continue
        has_kernel = whole.device.type != "cuda" or not weight_limit(
            whole.device, whole.dtype, _half(weight, False).shape
        )
        if has_kernel and editor.can_fuse("mlp", product.replaced[0], line):
            order = [x.name == chunk.results[1].name for x in line.call.args[:2]]
            product.weights = [_half(weight, is_second) for is_second in order]
            product.biases = [bias and _half(bias, is_second) for is_second in order]
            product.results, product.activation = list(chunk.results), line.call.args[2]
            product.replaced.append(chunking)
            product.take_in(line)
