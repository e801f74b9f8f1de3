"""Where the config files are."""

from pathlib import Path

GROUPS = ("experiment", "model", "data", "task", "optimizer", "trainer", "callbacks", "logger")


def config_files(folder: Path, group: str) -> dict[str, Path]:
    """A group's choices by name. Files that start with an underscore are only parts of others."""
    paths = sorted((folder / group).glob("*.yaml"))
    if group:
        paths += sorted((folder / group).glob("[!._]*/*.yaml"))
    return {
        path.relative_to(folder / group).with_suffix("").as_posix(): path
        for path in paths
        if not path.name.startswith(("_", "."))
    }
