"""Uses the modules directly, on a model's embeddings and cached keys, beside the code that they replace."""

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from common import argument_parser, load
from fastpatch import BlockMeanPool, FastRMSNorm, FastT5LayerNorm

TEXT = "Sparse attention gives each block of keys a summary, and reads only the blocks whose summary matches the query."


def show(module: nn.Module, x: Tensor, ours: Tensor, stock: Tensor) -> None:
    difference = (ours.float() - stock.float()).norm() / stock.float().norm()
    print(f"{module}: {list(x.shape)} -> {list(ours.shape)}, relative difference {difference:.1e}")


@torch.no_grad()
def main() -> None:
    args = argument_parser(__doc__, "google-t5/t5-small", TEXT).parse_args()
    model, tokenizer = load(AutoModel, args.model, args.dtype)
    tokens = tokenizer(args.text, return_tensors="pt").input_ids.to(model.device)

    x = model.get_input_embeddings()(tokens)
    width = x.shape[-1]
    for fast, stock in [(FastT5LayerNorm(width), T5LayerNorm(width)), (FastRMSNorm(width), LlamaRMSNorm(width))]:
        nn.init.normal_(stock.weight)
        fast.load_state_dict(stock.state_dict())
        show(fast, x, fast.to(x)(x), stock.to(x)(x))

    if model.config.is_encoder_decoder:
        cache = model(tokens, decoder_input_ids=tokens[:, :1], use_cache=True).past_key_values.cross_attention_cache
    else:
        cache = model(tokens, use_cache=True).past_key_values
    # The cache is [batch, heads, tokens, size]; the kernel reads this transposed view without a copy.
    keys = cache.layers[0].keys.transpose(1, 2)
    pool = BlockMeanPool(block_size=8)
    show(pool, keys, pool(keys), torch.stack([block.mean(1) for block in keys.split(pool.block_size, 1)], 2))


if __name__ == "__main__":
    main()
