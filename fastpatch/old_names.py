"""The private names in pickles from 0.2.0 and 0.3.0. The list is complete, as later ones name `fastpatch.pickles`."""

import sys
from types import ModuleType

from fastpatch import pickles
from fastpatch.ops.sparse.config import SparseAttentionConfig

_SAME_NAMES = {
    "generation.entry": "Generate",
    "passes.entry": "Passes ForwardPasses TrainingPasses",
    "patching.loss.forward": "Forward",
    "patching.loss_forward": "Forward replica_of",
    "patching.methods": "rebuild replica_of",
    "patching.report": "Entry Replay PatchReport",
    "patching.swap": "revive",
    "patching.t5.attention": "choose_path",
    "verification": "Verification",
}


def _restore(home: str, name: str, definition: object) -> None:
    """A module that no longer exists gets an empty one in its place."""
    setattr(sys.modules.setdefault(f"fastpatch.{home}", ModuleType(f"fastpatch.{home}")), name, definition)


def restore_all() -> None:
    """Call it once the whole package has been imported."""
    for home, names in _SAME_NAMES.items():
        for name in names.split():
            _restore(home, name, getattr(pickles, name))
    _restore("patching.t5_attention", "go_lean", vars(pickles)["choose_path"])
    _restore("ops.sparse_config", "SparseAttentionConfig", SparseAttentionConfig)
