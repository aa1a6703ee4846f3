"""What the tests of pages and of shared steps have in common."""

import copy
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calls import Listener
from fastpatch import patch_model
from fastpatch.generation.paged.rows import Row
from fastpatch.generation.paged.step import PagedStep
from support import tiny

PAD = 0
PATIENCE = 120  # seconds, after which a test that hangs fails


class Steps:
    """Lists each step on pages, and follows the pages themselves."""

    def __init__(self):
        self.sizes, self.lengths, self.logits, self.page_counts = [], [], [], []
        self._pages = weakref.WeakValueDictionary()

    @property
    def rows(self):
        return list(map(len, self.lengths))

    @property
    def live_pages(self):
        return len(self._pages)


@pytest.fixture
def steps(monkeypatch):
    found, run_on, add_page = Steps(), PagedStep.run_on, Row.add_page

    def noted_run(step, rows, tokens):
        logits = run_on(step, rows, tokens)
        found.sizes.append(step.cache.size)
        found.lengths.append([row.length for row in rows])
        found.logits.append(logits.clone())
        found.page_counts.append(len({id(page) for row in rows for page in row.pages}))
        return logits

    def poisoned_page(row, layout, device):
        add_page(row, layout, device)
        found._pages[id(row.pages[-1])] = row.pages[-1].fill_(255)  # which is NaN in each float type

    monkeypatch.setattr(PagedStep, "run_on", noted_run)
    monkeypatch.setattr(Row, "add_page", poisoned_page)
    return found


def pair(device, model_type="llama", dtype=torch.float32, **overrides):
    stock = tiny(model_type, device, dtype, **{"max_position_embeddings": 256} | overrides)
    stock.generation_config.update(pad_token_id=PAD, eos_token_id=None, do_sample=False)
    return patch_model(copy.deepcopy(stock)), stock


def ragged(model, lengths, seed=0):
    """A batch that is padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 60, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (tokens * mask).to(model.device), "attention_mask": mask.to(model.device)}


def seeded(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **options)


def at_once(model, calls, delays=None):
    """The result of each call, or its exception."""

    def call(options, delay):
        time.sleep(delay)
        return model.generate(**options)

    with ThreadPoolExecutor(len(calls)) as threads:
        futures = list(map(threads.submit, [call] * len(calls), calls, delays or [0] * len(calls)))
        return [future.exception(PATIENCE) or future.result() for future in futures]


def assert_as_stock_alone(stock, calls, results):
    for options, found in zip(calls, results, strict=True):
        assert isinstance(found, torch.Tensor), found
        listener = Listener() if "streamer" in options else None
        assert torch.equal(found, stock.generate(**options | {"streamer": listener}))
        assert listener is None or options["streamer"].heard == listener.heard
