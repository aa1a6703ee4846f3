"""The places where pickles written by 0.2.0 look for things that have moved since.

Such pickles also name `patching.swap.revive`, `patching.report`, `generation.entry.Generate`, `verification` and
`modules`, which must stay where they are or be added here.
"""

import sys
from types import ModuleType

from fastpatch.ops.sparse.config import SparseAttentionConfig
from fastpatch.patching.loss.forward import Forward
from fastpatch.patching.methods import replica_of
from fastpatch.patching.t5.attention import choose_path

_MOVED: dict[str, dict[str, object]] = {
    "fastpatch.ops.sparse_config": {"SparseAttentionConfig": SparseAttentionConfig},
    "fastpatch.patching.loss_forward": {"Forward": Forward, "replica_of": replica_of},
    "fastpatch.patching.t5_attention": {"go_lean": choose_path},
}

for _name, _members in _MOVED.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
