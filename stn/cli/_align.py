"""The `stn align` command, which aligns a set of images and writes the results to a folder."""

import logging

from stn import registration
from stn.cli._keys import AlignKeys
from stn.registration._sets.results import FIGURE, TABLE

log = logging.getLogger(__name__)


def align(keys: AlignKeys) -> int:
    summary = registration.align(keys.input, **keys.model_dump(exclude={"input"})).summary
    log.info("Aligned %(ok)d of %(frames)d frames (%(transform)s) in %(seconds).1f s", summary)
    if steps := summary["framewise_displacement"]:
        numbers = steps["mean"], summary["unit"], steps["max"]
        log.info("Framewise displacement: %.3g %s on average, %.3g at most", *numbers)
    log.info("The results are in %s; check the alignment in %s", keys.output_dir, FIGURE)
    if summary["status"] == "failed":
        log.error("error: half of the frames or more are not aligned; %s says why", TABLE)
        return 1
    return 0
