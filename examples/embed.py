"""Finds the sentence nearest to a query with a MiniLM encoder, stock and then patched."""

import torch
import torch.nn.functional as F
from transformers import AutoModel

from common import argument_parser, compare, load

TEXT = "How do I keep bread from going stale?"
SENTENCES = [
    "The night train to Vienna leaves from platform four.",
    "Wrap the loaf in a cloth, and store it somewhere cool.",
    "Tomatoes need six hours of sun.",
    "A bicycle chain should be oiled after every ride in the rain.",
    "The museum is closed on Mondays.",
]


def main() -> None:
    args = argument_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2", TEXT).parse_args()
    model, tokenizer = load(AutoModel, args.model, args.dtype)

    @torch.no_grad()
    def embed(text: str) -> torch.Tensor:
        inputs = tokenizer(text, truncation=True, return_tensors="pt").to(model.device)
        return F.normalize(model(**inputs).last_hidden_state.mean(1))

    def search() -> str:
        """One call a text, as a server gets them. Texts of different lengths share a graph."""
        scores = torch.cat([embed(sentence) for sentence in SENTENCES]) @ embed(args.text)[0]
        return SENTENCES[int(scores.argmax())]

    compare(model, search)


if __name__ == "__main__":
    main()
