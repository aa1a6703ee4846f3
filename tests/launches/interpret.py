import torch
from decode_steps import fused

from launches import noise


@torch.no_grad()
def programs():
    table, index = noise(50, 67), torch.tensor([0, 49, -50]).cuda()
    with fused("cuda"):
        rows = torch.cat([table[index].float().cos(), table[-3:, :5].float()], 1)
        results = [rows.half(), rows > 0, index + 1, *((rows * scale).bfloat16() for scale in range(30))]
    assert all(result.is_cuda for result in results)


LAUNCHES = [programs]
