"""Builds the native core. Without a C compiler streamflow installs all the same, and PyAV does its work."""

from glob import glob

from setuptools import Extension, find_packages, setup

core = Extension(
    "streamflow.video.native._core",
    sources=sorted(glob("streamflow/video/native/*.c")),
    depends=sorted(glob("streamflow/video/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fvisibility=hidden"],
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
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
