"""Makes `os.fork` wait for a compilation in another thread, whose locks the child would never see released."""

import os
import threading
from functools import partial

import llvmlite.binding as llvm

# Hold this round Python that takes locks of its own, as an import does, and `cached_property` before Python 3.12.
no_fork = threading.RLock()

for _lock in (llvm.ffi.lib._lock, no_fork):  # a fork takes them in the reverse order, as the compiler does
    _release = partial(_lock.__exit__, None, None, None)
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_release, after_in_child=_release)
