"""Jobs that generate, score and embed, with sizes that vary from call to call."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from traffic import Traffic, word_tokenizer
from workloads import CHAT, make

Chat = list[dict[str, str]]


class Job(NamedTuple):
    model: nn.Module
    run: Callable[[Callable[[], None]], object]  # It calls its argument after each call or training step.


def _for_each(model: nn.Module, call: Callable[[Any], object], items: Sequence[Any]) -> Job:
    def run(lap: Callable[[], None]) -> None:
        for item in items:
            call(item)
            lap()

    return Job(model, run)


class _Assistant:
    def __init__(self, name: str) -> None:
        self.model = make(name)
        self.tokenizer = word_tokenizer(self.model)

    def answer(self, chats: list[Chat], new_tokens: int, **options: Any) -> list[str]:
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to("cuda")
        tokens = self.model.generate(**inputs, max_new_tokens=new_tokens, **options)
        return self.tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :])


def chat(traffic: Traffic) -> Job:
    """Each turn sends the whole history, and streams the answer from a new thread."""
    assistant, history, turns = _Assistant("llama-1b"), [], []
    for _ in range(8):
        history, new_tokens = [*history, traffic.turn(15, 500)], traffic.length(16, 96)
        turns.append((history, new_tokens))
        history = [*history, traffic.turn(new_tokens, new_tokens, "assistant")]

    def stream(turn: tuple[Chat, int]) -> None:
        streamer = transformers.TextIteratorStreamer(assistant.tokenizer, skip_prompt=True, timeout=60)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(assistant.answer, [turn[0]], turn[1], streamer=streamer, **CHAT)
            "".join(streamer)

    return _for_each(assistant.model, stream, turns)


def one_answer(traffic: Traffic) -> Job:
    assistant = _Assistant("llama-1b")
    return _for_each(assistant.model, lambda chats: assistant.answer(chats, 50), [[[traffic.turn(30, 30)]]])


def long_documents(traffic: Traffic) -> Job:
    assistant = _Assistant("llama-8b")
    questions = [([[traffic.turn(2000, 6000)]], traffic.length(8, 24)) for _ in range(8)]
    return _for_each(assistant.model, lambda question: assistant.answer(*question), questions)


def batches(traffic: Traffic) -> Job:
    assistant = _Assistant("llama-1b")
    work = [[[traffic.turn(25, 300)] for _ in range(traffic.randint(6, 64))] for _ in range(8)]
    return _for_each(assistant.model, lambda chats: assistant.answer(chats, 32, **CHAT), work)


def threads(traffic: Traffic) -> Job:
    assistant = _Assistant("llama-1b")
    waves = [[([[traffic.turn(15, 800)]], traffic.length(6, 18)) for _ in range(16)] for _ in range(2)]
    pool = ThreadPoolExecutor(16)
    return _for_each(assistant.model, lambda wave: list(pool.map(lambda x: assistant.answer(*x), wave)), waves)


def constrained(traffic: Traffic) -> Job:
    """A function names the tokens that may come next, as libraries for structured output do."""
    assistant = _Assistant("qwen2.5-0.5b")
    allowed = [traffic.tokens(1, 10000) for _ in range(7)]
    work = [[[traffic.turn(50, 400)] for _ in range(rows)] for rows in (1, 4, 1, 1, 4, 1)]

    def answer(chats: list[Chat]) -> None:
        assistant.answer(chats, 32, prefix_allowed_tokens_fn=lambda _, text: allowed[len(text) % len(allowed)])

    return _for_each(assistant.model, answer, work)


def speech(traffic: Traffic) -> Job:
    model = make("whisper-small", "ForSpeechSeq2Seq", torch.float16)
    clips = [torch.randn(traffic.randint(1, 8), 80, 3000, dtype=torch.float16) for _ in range(6)]
    return _for_each(model, lambda x: model.generate(x.cuda(), max_new_tokens=48, num_beams=5).tolist(), clips)


def scoring(traffic: Traffic) -> Job:
    """Log-likelihoods as evaluation harnesses take them: longest first, padded on the right, and with no mask."""
    model = make("llama-1b")
    texts = sorted((torch.tensor(traffic.tokens(30, 300)) for _ in range(16 * 120)), key=len, reverse=True)

    @torch.no_grad()
    def score(start: int) -> None:
        tokens = nn.utils.rnn.pad_sequence(texts[start : start + 16], batch_first=True).cuda()
        model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).tolist()

    return _for_each(model, score, range(0, len(texts), 16))


def _loaded_by(kind: Any, model: Any) -> Any:
    """sentence-transformers loads its models from a folder."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        word_tokenizer(model).save_pretrained(folder)
        return kind(folder, device="cuda", model_kwargs={"dtype": "auto", "use_kernels": False})


def corpus(traffic: Traffic) -> Job:
    from sentence_transformers import SentenceTransformer

    model = _loaded_by(SentenceTransformer, make("bert-base", "", torch.float16))
    return _for_each(model, model.encode, [[traffic.text(12, 500) for _ in range(2000)] for _ in range(4)])


def queries(traffic: Traffic) -> Job:
    from sentence_transformers import SentenceTransformer

    model = _loaded_by(SentenceTransformer, make("minilm", "", torch.float32))
    return _for_each(model, model.encode, [traffic.text(4, 64) for _ in range(600)])


def reranking(traffic: Traffic) -> Job:
    from sentence_transformers import CrossEncoder

    model = _loaded_by(CrossEncoder, make("minilm", "ForSequenceClassification", torch.float32, num_labels=1))
    work = [(traffic.text(5, 25), [traffic.text(40, 260) for _ in range(traffic.randint(10, 60))]) for _ in range(150)]
    return _for_each(model, lambda search: model.rank(*search), work)
