import torch

from fastpatch.ops.sampling.beams import advance_beams
from fastpatch.ops.sampling.best_token import best_tokens
from fastpatch.ops.sampling.candidates import top_candidates
from fastpatch.ops.sampling.repeats import penalize_repeats
from fastpatch.ops.sampling.sample import sample
from fastpatch.ops.sampling.timestamps import constrain_timestamps
from launches import noise


@torch.no_grad()
def samples():
    for tokens in (97, 9001):
        sample(noise(3, tokens).round(), noise(3, tokens, dtype=torch.float32).abs(), 0.8, 50, 0.9, 0.01)
        best_tokens(noise(3, tokens))
        sample(noise(3, tokens), noise(3, tokens, dtype=torch.float32).abs(), 0.8, tokens, 1.0, 0.0)
        text = torch.randint(tokens, (6, 5)).cuda()
        scores = penalize_repeats(noise(6, tokens), text, text.unfold(1, 2, 1), text[:, 0] % 3, 1.2)
        for top_k in (20, tokens):
            sample(scores, scores.abs(), 0.8, top_k, 0.9, 0.01)
        constrain_timestamps(noise(6, tokens), text, 2, tokens // 2, 9, tokens, True)
        advance_beams(*top_candidates(scores, noise(2, 3, dtype=torch.float32), 6), text, text[0], None, tokens)


LAUNCHES = [samples]
