"""Creating a plugin file from a template."""

import os
import re
from importlib import metadata
from pathlib import Path
from string import Template

from ..utils.errors import InputError
from ..utils.filesystem import write_text


def create_plugin_file(kind: str, name: str) -> Path:
    """Write NAME.py in the working directory. An existing file is never overwritten."""
    name = name.lower().removesuffix(".py")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name):
        raise InputError(f"name must be at most 60 of a-z, 0-9 and _, starting with a letter, got {name!r}")
    if name == "all" or name in metadata.entry_points(group=f"fsbench.{kind}s").names:
        raise InputError(f"the {kind} name {name!r} is already in use; choose another")
    template = Template((Path(__file__).parent / "templates" / f"{kind}.py.txt").read_text(encoding="utf-8"))
    # The suffix keeps the class from shadowing a name that the file imports.
    title, path = f"{name}_{kind}".title().replace("_", ""), Path(f"{name}.py")
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another name, or delete it")
    write_text(path, template.substitute(name=name, title=title))
    return path
