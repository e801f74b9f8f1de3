"""Print the requirements in pyproject.toml, one per line, for `pip install -r`."""

import argparse
import re
import tomllib
from pathlib import Path
from typing import Any


def with_extras(project: dict[str, Any], extras: list[str]) -> list[str]:
    lines = list(project["dependencies"])
    for extra in extras:
        for line in project["optional-dependencies"][extra]:
            self_reference = re.fullmatch(rf"{project['name']}\[(.*)]", line)
            lines += (
                with_extras(project, self_reference[1].split(",")) if self_reference else [line]
            )
    return list(dict.fromkeys(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="the extras whose requirements are included")
    parser.add_argument("--oldest", action="store_true", help="pin each package to its lower bound")
    options = parser.parse_args()
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    for line in with_extras(tomllib.loads(text)["project"], options.extras):
        print(line.replace(">=", "==") if options.oldest else line)


if __name__ == "__main__":
    main()
