"""What the fork server holds, so that no rank or command forked from it pays for these imports."""

import gc
import importlib

from tests.support import share_composer

MODULES = [
    *("torch._dynamo", "peft", "pytest"),
    *("launcher.cli.main", "launcher.cli.sweep", "launcher.planner.auto", "launcher.train.run"),
]

# A collection in a child would walk these objects, and so copy every page that holds one.
gc.disable()
for name in MODULES:
    importlib.import_module(name)
share_composer().load(["data=files", "data.path=any", "precision=fp32"])
gc.freeze()
gc.enable()
