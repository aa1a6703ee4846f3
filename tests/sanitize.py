"""Runs the launches that are named, or all, for compute-sanitizer. docs/development.md has the command."""

import importlib
import pkgutil
import sys

import torch

import launches

FAMILIES = [importlib.import_module(f"launches.{found.name}") for found in pkgutil.iter_modules(launches.__path__)]
LAUNCHES = [launch for family in FAMILIES for launch in family.LAUNCHES]

if __name__ == "__main__":
    for launch in LAUNCHES:
        if launch.__name__ not in (sys.argv[1:] or [launch.__name__]):
            continue
        launch()
        torch.cuda.synchronize()
        print(launch.__name__, "done", flush=True)
