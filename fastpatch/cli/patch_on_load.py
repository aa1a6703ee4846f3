"""In a process of `fastpatch run`, has transformers' from_pretrained patch each model that it returns."""

import contextlib
import functools
import os
import sys
from contextvars import ContextVar
from typing import Any

from torch import nn

from fastpatch.cli.job_report import JobReport
from fastpatch.patcher import modules_named, patch_model
from fastpatch_launcher.job import Job

_OPT_INS = "sparse_attention", "fused_loss", "skip_padding"  # patch_model refuses these where they cannot apply
_is_loading = ContextVar("fastpatch_is_loading", default=False)


def install(base_class: Any) -> None:
    """`base_class` is PreTrainedModel, whose from_pretrained the auto classes, pipelines and trainers all call."""
    if (job := Job.of_this_process()) is None:
        return
    load, report = base_class.from_pretrained.__func__, JobReport(job)

    @functools.wraps(load)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        if _is_loading.get():  # A model that loads a part of itself is patched once, when it is whole.
            return load(cls, *args, **kwargs)
        token = _is_loading.set(True)
        try:
            loaded = load(cls, *args, **kwargs)
        finally:
            _is_loading.reset(token)
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info=True
        title = f"{model.name_or_path or 'a model'} ({type(model).__name__}), in process {os.getpid()}"
        for left_out in _patch_with_what_applies(model, job.options):
            with contextlib.suppress(OSError):
                print(f"fastpatch run: {title}: {left_out}", file=sys.stderr)
        report.watch(model, title)
        return loaded

    base_class.from_pretrained = classmethod(from_pretrained)


def _patch_with_what_applies(model: nn.Module, options: dict[str, Any]) -> list[str]:
    """Returns a sentence for each flag that does not fit this model. It may be meant for another one of the job."""
    options, left_out = dict(options), []
    for option in "include", "exclude":
        if globs := options[option]:
            options[option] = [glob for glob in globs if modules_named(model, glob)]
            left_out += [f"--{option} {glob!r} matches no module" for glob in globs if glob not in options[option]]
    while True:
        try:
            patch_model(model, **options)
            return left_out
        except ValueError as error:
            option, _, cause = str(error).partition(": ")
            if option not in _OPT_INS or not options[option]:
                raise
            options[option] = False
            left_out.append(f"--{option.replace('_', '-')} is left out: {cause}")
