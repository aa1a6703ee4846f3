"""Made-up text for models with random weights. It is seeded, so stock and fastpatch get the same work."""

import random
from typing import Any

import tokenizers
import transformers

_FIRST_WORD, _LAST_WORD = 5, 20000
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ 'w3 ' if turn.role == 'user' else 'w4 ' }}{{ turn.content }} w2 {% endfor %}"
    "{{ 'w4 ' if add_generation_prompt }}"
)


def word_tokenizer(model: Any) -> Any:
    """Token n is the word "wn", so whatever the model generates can be decoded."""
    vocabulary = {f"w{number}": number for number in range(model.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("w0", "w2")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        eos_token="w2",
        padding_side="left" if model.can_generate() else "right",
        chat_template=_CHAT_TEMPLATE,
        model_max_length=model.config.max_position_embeddings,
        model_input_names=["input_ids", "attention_mask"],
    )


class Traffic(random.Random):
    def length(self, shortest: int, longest: int) -> int:
        """Short texts are more common than long ones: the logarithm is uniform."""
        return round(shortest * (longest / shortest) ** self.random())

    def tokens(self, shortest: int, longest: int) -> list[int]:
        return self.choices(range(_FIRST_WORD, _LAST_WORD), k=self.length(shortest, longest))

    def text(self, shortest: int, longest: int) -> str:
        return " ".join(f"w{token}" for token in self.tokens(shortest, longest))

    def turn(self, shortest: int, longest: int, role: str = "user") -> dict[str, str]:
        return {"role": role, "content": self.text(shortest, longest)}
