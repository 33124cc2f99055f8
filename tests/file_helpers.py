from pathlib import Path


def read_tree(directory):
    """Return the content of every file below `directory`, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
