"""The build hook of `make wheel`, which adds the extension's library for the installed torch to the wheel."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

from eagerlayout import native


class PrebuiltLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = native.import_extension()
        folder = native.build.PREBUILT.resolve().relative_to(Path(self.root).resolve())
        build_data["force_include"][str(library)] = str(folder / library.name)
        build_data.update(pure_python=False, infer_tag=True)
