"""The folder in which a run keeps its work, so that it can continue after an interruption."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stn._base.errors import InputError
from stn._base.files import PARTIAL_SUFFIX, atomic_write, lock_file, write_text
from stn._base.outputs import Outputs, replace_entries
from stn._base.version import __version__
from stn.registration._alignment import SET_FILE
from stn.registration._scan import Scan
from stn.registration._sets.fit_tracker import Track
from stn.registration._sets.store import FIELDS_FOLDER, AlignmentStore
from stn.registration._storage import Storage

log = logging.getLogger(__name__)

_FOLDER, _LOCK, _DIGEST, _TEMPLATE = f"align{PARTIAL_SUFFIX}", "lock", "digest.txt", "fitted.npz"


def digest_of(settings: Iterable[Any]) -> str:
    """Return a hash of a run's inputs and options. A file counts by its place, size and date."""
    digest = hashlib.sha256(__version__.encode())
    for setting in settings:
        if isinstance(setting, (Scan, torch.Tensor, np.ndarray)):
            # Hashing an array would read all of it, so a run on arrays never continues another.
            setting = os.urandom(16)
        elif isinstance(setting, Path):
            files = sorted(setting.iterdir()) if setting.is_dir() else [setting]
            setting = [(f.resolve(), (s := f.stat()).st_size, s.st_mtime_ns) for f in files]
        digest.update(repr(setting).encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()


class UnfinishedRun:
    """The template and the alignments of a run, in a subfolder of its `output_dir`.

    The results are written into that subfolder too, and `finish` moves them into place.

    Args:
        output_dir: The folder for the results.
        outputs: The rules for replacing existing files.
        names: The names of all files and folders that can be results.
        digest: The result of `digest_of`. Only a run with the same digest is continued.
    """

    def __init__(
        self, output_dir: Path, outputs: Outputs, names: Sequence[str], digest: str
    ) -> None:
        self._output_dir, self._outputs, self._names = output_dir.absolute(), outputs, names
        self.folder, self._digest = output_dir / _FOLDER, digest

    @contextmanager
    def opened(self, overwrite: bool) -> Iterator[None]:
        """Lock the folder during the block. Remove it afterward, unless it holds unsaved work."""
        self._check_outputs()
        created = [place for place in self.folder.parents if not place.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / _LOCK).open("a") as lock:
            lock_file(lock, self.folder.parent, exclusive=True)
            self._clear(overwrite)
            try:
                yield
            except BaseException:
                if self._has_work():
                    log.info("To keep the frames that are fitted, run the same command again")
                    raise
                shutil.rmtree(self.folder, ignore_errors=True)
                with suppress(OSError):
                    for place in created:
                        place.rmdir()
                raise
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, template: Scan, track: Track | None, store: AlignmentStore) -> None:
        """Save the template and its track, and create the file to which `store` adds frames."""
        store.create_file()
        with atomic_write(self.folder / _TEMPLATE) as scratch, scratch.open("wb") as file:
            np.savez(file, template.values.cpu().numpy(), *([track.rows] if track else []))
        write_text(self.folder / _DIGEST, self._digest)

    def resume(
        self, device: torch.device | None
    ) -> tuple[Scan, Track | None, AlignmentStore] | None:
        """Return the template, track and alignments of an interrupted run, if there is one."""
        if not self._has_work():
            return None
        _drop_torn_lines(self.folder / SET_FILE)
        store = AlignmentStore.load(self.folder, device)
        with np.load(self.folder / _TEMPLATE) as saved:
            values = torch.from_numpy(saved["arr_0"]).to(device)
            track = Track(saved["arr_1"]) if "arr_1" in saved else None
        log.info("Continuing an interrupted run, which had fitted %s frames", f"{len(store):,}")
        return Scan._from_parts(values, store.fixed, Storage("float32")), track, store

    def finish(self) -> Path:
        """Move the results into `output_dir`, and return that folder."""
        self._check_outputs()
        written = [name for name in self._names if (self.folder / name).exists()]
        # Remove all of an earlier result, because its files could be mistaken for new ones.
        outdated = self._names if (self._output_dir / SET_FILE).exists() else ()
        replace_entries(self.folder, self._output_dir, written, outdated)
        return self._output_dir

    def _has_work(self) -> bool:
        return all((self.folder / name).is_file() for name in (_DIGEST, _TEMPLATE, SET_FILE))

    def _check_outputs(self) -> None:
        self._outputs.check(self.folder.parent / name for name in self._names)

    def _clear(self, overwrite: bool) -> None:
        """Remove all that an earlier run left in the folder, except work that can be continued."""
        kept = [_LOCK]
        if self._has_work() and (self.folder / _DIGEST).read_text() == self._digest:
            kept += [_DIGEST, _TEMPLATE, SET_FILE, FIELDS_FOLDER]
        elif self._has_work() and not overwrite:
            raise InputError(
                f"{self.folder} holds an interrupted run with other inputs or keys; repeat that "
                "run's command to finish it, or add overwrite=true to discard it"
            )
        for path in self.folder.iterdir():
            if path.name not in kept:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _drop_torn_lines(path: Path) -> None:
    """Cut the file off at its first incomplete line, which a killed process can leave."""
    with path.open("rb+") as file:
        end = 0
        with suppress(ValueError):
            for line in file:
                if json.loads(line) and line.endswith(b"\n"):
                    end += len(line)
        file.truncate(end)
