"""What differs by operating system: cores, memory, the kind of machine, locks and guard pages."""

import sys

if sys.platform == "win32":
    raise OSError("Tilewright does not run on Windows itself: use it inside WSL (wsl --install)")
