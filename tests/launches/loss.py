import torch

from fastpatch.ops.loss.cross_entropy import logit_gradient, scale_gradient, summarize_logits
from launches import noise


@torch.no_grad()
def losses():
    """Without the projection: racecheck crashes in cuBLAS's kernel for a few rows of 9000 outputs."""
    for classes in (97, 9000):
        logits, target = noise(5, classes).detach(), torch.randint(classes, (5,)).cuda()
        summary, _ = summarize_logits(logits, target, True)
        logit_gradient(logits, target, summary, torch.ones(5).cuda())
    scale_gradient(noise(5, 1000).detach(), torch.ones(()).cuda())


LAUNCHES = [losses]
