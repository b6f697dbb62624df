"""decord's interface for reading on the CPU.

Put `streamflow.compat.` before `decord` in `from decord import …`, and `from streamflow.compat` before `import decord`.
"""

from streamflow.compat.decord import bridge
from streamflow.compat.decord.arrays import cpu, gpu
from streamflow.compat.decord.reader import VideoReader
from streamflow.compat.opening import ReadError as DECORDError

__all__ = ["DECORDError", "VideoReader", "bridge", "cpu", "gpu"]
