"""Checkpoints that are saved on any number of ranks and loaded on any other.

saving.py    `save_checkpoint`
loading.py   `load_checkpoint`
layout.py    where a rank's tensors lie in a checkpoint, for both of those
storage.py   writes and reads the files of one save, with their checksums
folder.py    the folder around those files, in which a new save replaces the old one at once
fastmoe.py   `load_fastmoe_checkpoint`
"""

from smartmoe.checkpoint.fastmoe import load_fastmoe_checkpoint
from smartmoe.checkpoint.folder import has_checkpoint
from smartmoe.checkpoint.loading import load_checkpoint
from smartmoe.checkpoint.saving import save_checkpoint

__all__ = ["has_checkpoint", "load_checkpoint", "load_fastmoe_checkpoint", "save_checkpoint"]
