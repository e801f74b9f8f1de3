"""Lists the config groups and their files."""

from pathlib import Path

GROUPS = ("experiment", "model", "data", "task", "optimizer", "trainer", "callbacks", "logger")


def config_files(folder: Path, group: str) -> dict[str, Path]:
    """Return the YAML files of a config group, by option name.

    Files whose names start with an underscore are left out, because they are only meant to be
    included by other configs.
    """
    paths = sorted((folder / group).glob("*.yaml"))
    if group:
        paths += sorted((folder / group).glob("[!._]*/*.yaml"))
    return {
        path.relative_to(folder / group).with_suffix("").as_posix(): path
        for path in paths
        if not path.name.startswith(("_", "."))
    }
