"""Measures every published figure, writes results.json, and redraws the docs' tables and charts from it.

It needs a GPU with 80 GB, matplotlib, and liger-kernel, peft, bitsandbytes, torchao, compressed-tensors,
sentence-transformers, diffusers and timm.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import publish
from tables import DATA, DATA_VARIABLE

SPEED = ["cold_start", "serving", "replay", "quantized", "passes", "peers", "training", "models", "sparse"]
SPEED += ["norms", "other_kernels", "other_libraries"]
QUALITY = {"training_quality": "google-t5/t5-small", "sparse_quality": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file of prose, which the quality benchmarks need")
    parser.add_argument("--only", nargs="*", choices=[*SPEED, *QUALITY], help="other results are kept")
    args = parser.parse_args()
    chosen = [*SPEED, *QUALITY] if args.only is None else args.only
    if QUALITY.keys() & chosen and not (args.text and args.text.is_file()):
        parser.error(f"--text: expected a file for the quality benchmarks, got {args.text}")
    for name in chosen:  # a process each, so that none inherits another's memory or compiled code
        command = [sys.executable, Path(__file__).with_name(f"{name}.py")]
        command += [QUALITY[name], args.text] if name in QUALITY else []
        subprocess.run(command, env=os.environ | {DATA_VARIABLE: str(DATA)}, check=True)
    publish.main()


if __name__ == "__main__":
    main()
