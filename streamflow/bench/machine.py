"""The hardware and the versions that a result belongs to."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path

import av
import psutil

from streamflow.system import usable_cores

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_PACKAGES = {
    "streamflow": ["streamflow-video"],
    "torch": ["torch"],
    "NumPy": ["numpy"],
    "PyAV": ["av"],
    "OpenCV": ["opencv-python", "opencv-python-headless", "opencv-contrib-python"],
    "DALI": ["nvidia-dali-cuda120", "nvidia-dali-cuda130"],
    "TorchCodec": ["torchcodec"],
    "decord2": ["decord2"],
    "SPDL": ["spdl"],
    "KohakuClip": ["kohakuclip"],
}


def describe_machine(gpus: Sequence[str]) -> dict[str, str]:
    return {
        "CPU": _processor(),
        "cores": str(usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "GPU": ", ".join(gpus) or "none",
        "system": f"{platform.system()} {platform.machine()}",
    }


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """Ask the system, not torch, which also says no when its build or the driver is wrong."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                return True
    return any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so.1").exists()


def installed_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name, distributions in _PACKAGES.items():
        for distribution in distributions:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(distribution)
    return {**versions, "PyAV's FFmpeg": av.ffmpeg_version_info}


def describe_python(versions_of: Callable[[Iterable[str]], dict[str, str]], loader: str) -> str:
    """Return what matters of the Python that a loader has to itself."""
    names = {each: name for name, distributions in _PACKAGES.items() for each in distributions}
    found = versions_of(names)
    others = [f"{names[each]} {found[each]}" for each in ("torch", "numpy") if each in found and each != loader]
    return f"{found.get(loader, '')} in Python {found['python']} with {' and '.join(others)}".strip()


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
