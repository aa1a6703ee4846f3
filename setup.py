"""Adds the CUDA library to the package that pyproject.toml describes."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.editable_wheel import editable_wheel

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from buildtools import description, toolkit  # noqa: E402
from buildtools.compile import build_library  # noqa: E402


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Extension) -> None:
        build_library(ROOT / "csrc", Path(self.get_ext_fullpath(ext.name)))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class EditableWithoutLibrary(editable_wheel):
    def run(self) -> None:
        # An earlier editable install left its library in the checkout, where it would still be loaded.
        (ROOT / "fastpatch/ops/libfastpatch.so").unlink(missing_ok=True)
        super().run()


README = {
    "long_description": description.for_an_index((ROOT / "README.md").read_text(encoding="utf-8")),
    "long_description_content_type": "text/markdown",
}

if reason := toolkit.reason_to_skip_cuda():
    print(f"fastpatch: installing the PyTorch path only, without CUDA kernels: {reason}", file=sys.stderr)
    setup(cmdclass={"editable_wheel": EditableWithoutLibrary}, **README)
else:
    setup(
        ext_modules=[Extension("fastpatch.ops.libfastpatch", sources=[])],
        cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
        setup_requires=[] if toolkit.system_nvcc() else [toolkit.PYPI_COMPILER],
        **README,
    )
