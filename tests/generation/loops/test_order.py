"""The order of the loops' work, seen from a decoder that only notes its calls."""

import pytest
import torch
import transformers as T

from fastpatch.generation.loops.beams import beam_search
from fastpatch.generation.loops.call import Call
from fastpatch.generation.loops.sampling import sample
from outcomes import tokenizer

END = 9


class Counting:
    """Favours the token after each row's last. It is its own streamer."""

    def __init__(self, device, can_run_ahead=True):
        self.can_run_ahead, self.log = can_run_ahead, []
        self.table = 20 * torch.eye(64, device=device).roll(1, 1) + torch.rand(64, 64, device=device)

    def prefill(self, text):
        return self.table.index_select(0, text[:, -1])

    def prepare_step(self, text):
        self.log.append("prepare")

    def step(self, text):
        self.log.append(f"step{text.shape[1]}")
        return self.prefill(text)

    def step_ahead(self, text):
        return self.step(text) if self.can_run_ahead else None

    def is_step_outdated(self):
        return False

    def keep(self):
        pass

    def reorder(self, rows):
        self.log.append("reorder")

    def discard(self):
        self.log.append("discard")

    def put(self, tokens):
        self.log.append(f"put{tokens[0]}")

    def end(self):
        self.log.append("end")


def make_call(text, max_length, processors=(), criteria=(), streamer=None, **options):
    config = T.GenerationConfig(max_length=max_length, eos_token_id=END, pad_token_id=0, **options)
    config.length_penalty, config.num_return_sequences, config.early_stopping = 1.0, 1, True
    criteria = T.StoppingCriteriaList([T.MaxLengthCriteria(max_length), T.EosTokenCriteria(END), *criteria])
    return Call(text, T.LogitsProcessorList(processors), criteria, config, streamer)


def never(text, _):
    return torch.zeros_like(text[:, 0], dtype=torch.bool)


@pytest.mark.parametrize(
    ("can_run_ahead", "max_length", "criteria", "expected"),
    [
        (True, 99, [], "prepare step2 put7 step3 put8 step4 put9 discard end"),
        (True, 3, [T.MaxTimeCriteria(1e6), T.StopStringCriteria(tokenizer(), "w77")], "prepare step2 put7 put8 end"),
        (True, 2, [], "put7 end"),
        (False, 99, [], "prepare put7 step2 put8 step3 put9 end"),
        (True, 99, [never], "put7 step2 put8 step3 put9 end"),
    ],
)
def test_when_the_model_runs_ahead(device, can_run_ahead, max_length, criteria, expected):
    decoder = Counting(device, can_run_ahead)
    sample(decoder, make_call(torch.tensor([[6]], device=device), max_length, criteria=criteria, streamer=decoder))
    assert " ".join(decoder.log) == expected


@pytest.mark.parametrize(("criteria", "ending"), [([], ["reorder", "step3", "discard"]), ([never], ["reorder"])])
def test_when_beams_run_ahead(device, criteria, ending):
    decoder = Counting(device)
    decoder.table[:, END] += 10
    call = make_call(torch.tensor([[7], [7]], device=device), 99, criteria=criteria, num_beams=2)
    assert beam_search(decoder, call).sequences.tolist() == [[7, 8, 9]]
    assert decoder.log == ["reorder", "step2", *ending]


@pytest.mark.gpu
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("output_scores", [False, True])
def test_known_processors_never_wait_for_the_gpu(beams, do_sample, output_scores):
    class Strict(Counting):
        def step(self, text):
            torch.cuda.set_sync_debug_mode("error" if text.shape[1] < 11 else "default")
            return super().step(text)

    text, whisper = torch.tensor([[1, 2, 3], [11, 12, 13]], device="cuda"), T.GenerationConfig(eos_token_id=END)
    whisper.no_timestamps_token_id = 55
    processors = [
        T.SequenceBiasLogitsProcessor([[[4], 1.0], [[4, 5], -1.0]]),
        T.RepetitionPenaltyLogitsProcessor(1.2),
        T.NoRepeatNGramLogitsProcessor(2),
        T.EncoderNoRepeatNGramLogitsProcessor(2, text),
        T.MinLengthLogitsProcessor(12, END, "cuda"),
        T.InfNanRemoveLogitsProcessor(),
        T.WhisperTimeStampLogitsProcessor(whisper, 3),
        T.TemperatureLogitsWarper(0.9),
        T.TopKLogitsWarper(20),
        T.TopPLogitsWarper(0.99, min_tokens_to_keep=beams),
    ]
    options = {"num_beams": beams, "do_sample": do_sample, "output_scores": output_scores}
    call = make_call(text.repeat_interleave(beams, 0), 12, processors, return_dict_in_generate=True, **options)
    try:
        assert (sample if beams == 1 else beam_search)(Strict("cuda"), call).sequences.shape == (2, 12)
    finally:
        torch.cuda.set_sync_debug_mode("default")
