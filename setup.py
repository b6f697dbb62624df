"""Builds the native core. Without a C compiler streamflow installs all the same, and PyAV does its work."""

from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class NotingFailure(build_ext):
    """Leaves the reason for a failed build where the core would be, since pip shows none of it."""

    def build_extension(self, extension):
        self.failure = None
        try:
            super().build_extension(extension)
        except Exception as error:
            self.failure = f"...{str(error)[-200:]} `pip install -v` shows the compiler's output"
            raise

    def run(self):
        super().run()
        note = Path(self.get_ext_fullpath(core.name)).with_name("_core.failed")
        note.unlink(missing_ok=True)
        if self.failure:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.failure)


core = Extension(
    "streamflow.video.native._core",
    sources=sorted(glob("streamflow/video/native/*.c")),
    depends=sorted(glob("streamflow/video/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)
data = {f"streamflow.data.{folder}": folder for folder in ("grafana", "pipelines")}
setup(
    packages=[*find_packages(include=["streamflow*"]), *data],
    package_dir=data,
    package_data={
        "": ["py.typed", "*.pyi", "*.html", "*.jinja", "*.css", "page/*"],
        "streamflow.data.grafana": ["**/*.json", "**/*.yml", "*.yaml"],
    },
    include_package_data=False,
    ext_modules=[core],
    cmdclass={"build_ext": NotingFailure},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
