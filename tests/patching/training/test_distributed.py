"""DDP, FSDP2 and tensor parallelism, started with torchrun: two ranks on the CPU, one on a GPU."""

import os
import subprocess
import sys

import ranks
from support import tiny


def test_each_way_to_distribute(device, tmp_path):
    for model_type in {model_type for wrap, model_type, _ in ranks.CASES if wrap is ranks.tensor_parallel}:
        tiny(model_type).save_pretrained(tmp_path / model_type)
    count = 2 if device == "cpu" else 1
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # or sharding would pick a GPU
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={count}", ranks.__file__, device, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("holds: ") == count * len(ranks.CASES)
