"""The thread that runs the shared steps. It runs no caller's code, so no caller can hold up another.

Each round runs the prompts of new requests as one batch, queues a step for all rows, and only then reads the tokens
that it has fed to that step. So the GPU does not wait for the host.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from fastpatch.compat.generation import Model
from fastpatch.generation.loops.transfer import Download, upload
from fastpatch.generation.named_adapters import with_names
from fastpatch.generation.paged import rows as paged_rows
from fastpatch.generation.paged.company import Company
from fastpatch.generation.paged.forms import CallForm
from fastpatch.generation.paged.picking import Picker, left_padded
from fastpatch.generation.paged.requests import Request, Ride, send_back
from fastpatch.generation.paged.rows import Row
from fastpatch.generation.paged.runner import Demand, StepRunner
from fastpatch.generation.prompt import run_prompt
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.attention.pages import PageLayout

_MOST_PROMPT_TOKENS = 2**14  # of the prompts that run together, with their padding. The running rows wait for those.
# A few short prompts cost as much as a step, for which every running row waits. So they are collected, for a while.
_RUNNING_FOR_A_PROMPT, _MOST_ROUNDS_WAITED = 24, 8
_MOST_STREAMS_WOKEN = 32  # by a step, on average. Each thread that wakes takes the GIL from this one.
MOST_REQUESTS = 512  # that run at once


class Worker:
    """A request is in `waiting` or in `running` until it has been released."""

    def __init__(
        self, model: Model, form: CallForm, runner: StepRunner, company: Company, most_requests: int = MOST_REQUESTS
    ) -> None:
        self._model, self._form, self._runner, self._company = model, form, runner, company
        self._most_requests, self._rounds_waited = most_requests, 0
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._picked: list[Tensor] = []  # the next tokens of the running requests, in their order
        self._layout: PageLayout | None = None  # of their pages
        self._is_memory_full = False  # until a running request ends

    def run_round(self, rides: list[Ride]) -> None:
        """Whatever goes wrong, each call goes on alone from there, and meets the cause itself if it lasts."""
        requests, autocast = (*self.running, *self.waiting), self._form.autocast
        try:
            # Autocast keeps its casts of the weights while it lasts, so it must not last longer than a round.
            with torch.no_grad(), torch.autocast(self._model.device.type, autocast, enabled=autocast is not None):
                self._admit()
                if self.running or rides:
                    self._step(rides)
        except Exception:
            send_back(requests, rides)
            self.running, self._picked, self.waiting = [], [], deque()

    def _admit(self) -> None:
        """Runs the prompts of the requests that have waited longest, and of fewer if memory is short."""
        while self.waiting and self.waiting[0].is_cancelled:
            self.waiting.popleft()
        self._is_memory_full &= bool(self.running)
        count = min(len(self.waiting), self._most_requests - len(self.running))
        if not count or self._is_memory_full:
            return
        self._rounds_waited += 1
        if count * _RUNNING_FOR_A_PROMPT < len(self.running) and self._rounds_waited < _MOST_ROUNDS_WAITED:
            return
        self._rounds_waited = 0
        longest = itertools.accumulate((len(request.text) for request in itertools.islice(self.waiting, count)), max)
        count = max(sum(number * length <= _MOST_PROMPT_TOKENS for number, length in enumerate(longest, 1)), 1)
        while count:
            requests = list(itertools.islice(self.waiting, count))
            try:
                logits = self._run_prompts(requests)
            except torch.OutOfMemoryError:
                count //= 2
            else:
                for _ in requests:
                    self.waiting.popleft()
                return self._pick(requests, range(count), logits)
        self._is_memory_full = True
        if not self.running:  # Its caller then waits for the memory of the calls that ride, if any.
            self.waiting.popleft().release()

    def _run_prompts(self, requests: list[Request]) -> Tensor:
        """Gives each request its row, and returns their logits."""
        form, device, lengths = self._form, self._model.device, [len(request.text) for request in requests]
        self._runner.require_pages()
        self._take_room(lengths)
        places = torch.arange(-max(lengths), 0, device="cpu") + torch.tensor(lengths, device="cpu")[:, None]
        parts = left_padded([request.text for request in requests]), places.clamp(min=0), (places >= 0).long()
        tokens, positions, mask = upload(torch.stack(parts), torch.long, device)
        names = [request.adapter for request in requests if request.adapter is not None]
        with with_names(self._model, names if form.names_adapters else None) as model:
            outputs = run_prompt(model, tokens, form.config, form.inputs(positions, mask, cache := form.new_cache()))
        try:
            layout = paged_rows.layout_of(cache)
        except NotReplayable as failure:
            self._runner.refuse(failure)
            raise
        if self.running and layout != self._layout:
            raise NotReplayable("the model has changed")
        self._layout = layout
        rows = [Row(length, adapter=request.adapter) for length, request in zip(lengths, requests, strict=True)]
        for request, row in zip(requests, paged_rows.load(cache, layout, rows), strict=True):
            request.row = row
        return outputs.logits[:, -1]

    def _take_room(self, lengths: list[int]) -> None:
        """With a page for each running row, or a new row would soon push one out."""
        if self._layout and self.running:
            self._company.take_room(self._layout.nbytes * (sum(map(paged_rows.pages_for, lengths)) + len(self.running)))

    def _step(self, rides: list[Ride]) -> None:
        requests, device = self.running, self._model.device
        layout = self._layout if requests else rides[0].layout
        assert layout
        if any(ride.layout != layout for ride in rides):
            raise NotReplayable("the model has changed")
        if any(ride.may_have_changed_model for ride in rides):
            self._runner.notice_changes()
        fed, download = [ride.tokens for ride in rides], Download(device)
        if requests:
            download.start(picked := torch.cat(self._picked))
            fed.insert(0, picked.clamp(min=0))  # A failed draw is fed before the host has seen it.
        rows = [*(request.row for request in requests if request.row), *(row for ride in rides for row in ride.rows)]
        expected = max(len(self._company), min(len(rows) + len(self.waiting), self._most_requests))
        logits = self._runner.run(layout, rows, torch.cat(fed), Demand(expected, is_shared=len(self._company) > 1))

        start = len(requests)
        for ride in rides:
            ride.logits.set_result(logits[start : start + len(ride.rows)].clone())
            start += len(ride.rows)
        tokens = download.wait() if requests else []
        self.running, self._picked, burst = [], [], math.ceil(len(requests) / _MOST_STREAMS_WOKEN)
        places = [
            place for place, (token,) in enumerate(tokens) if self._goes_on(requests[place], token, burst, layout)
        ]
        self._pick([requests[place] for place in places], places, logits)

    def _goes_on(self, request: Request, token: int, burst: int, layout: PageLayout) -> bool:
        """Hands a request its token, and makes room for its next one."""
        row = request.row
        assert row
        row.advance()
        request.add(token, burst)
        if request.is_done or request.is_cancelled or row.reach > self._form.limit:
            self._is_memory_full = False
            if not request.is_done:
                request.release()
            return False
        try:
            if row.is_full:
                self._company.take_room(layout.nbytes)
                row.add_page(layout, self._model.device)
        except torch.OutOfMemoryError:  # Its text so far becomes its prompt.
            request.row, self._is_memory_full = None, True
            self.waiting.appendleft(request)
            return False
        request.steps += 1
        return True

    def _pick(self, requests: list[Request], places: Sequence[int], logits: Tensor) -> None:
        """Picks the next tokens from these rows of the logits, with one launch for all that sample alike."""
        groups: dict[Picker, list[tuple[int, Request]]] = {}
        for place, request in zip(places, requests, strict=True):
            groups.setdefault(request.processing.at(len(request.text)), []).append((place, request))
        self.running += [request for group in groups.values() for _, request in group]
        for picker, group in groups.items():
            own = [place for place, _ in group]
            is_a_run = own[-1] - own[0] == len(own) - 1
            scores = logits[own[0] : own[-1] + 1] if is_a_run else logits[upload(own, torch.long, logits.device)]
            self._picked.append(picker.pick(scores, [request.text for _, request in group]))
