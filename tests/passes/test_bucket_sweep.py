"""Every architecture that can be shrunk gives stock's answers at lengths that share a graph, or else is not padded."""

import pytest

import tiny_models
from pass_cases import BUCKET_WARM_UP
from pass_sweep import replay_forwards

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:fastpatch.* has none for head sizes")]


@pytest.mark.parametrize(("task", "model_type"), tiny_models.architectures())
def test_padded_forwards_give_stocks_answers(device, task, model_type):
    try:
        stock = tiny_models.build(task, model_type).to(device)
    except tiny_models.CannotShrink as reason:
        pytest.skip(str(reason))
    report = replay_forwards(stock, [8 + turn % 9 for turn in range(BUCKET_WARM_UP + 1)], (12, 16, 9, 7))
    assert report.replayed or model_type not in ("llama", "bert", "gpt2", "qwen3"), report
