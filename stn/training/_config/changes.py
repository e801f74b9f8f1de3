"""Comparing configs: which differences matter, and which a resumed run may make."""

from collections.abc import Iterable, Mapping
from typing import Any

from stn._base.errors import InputError, list_briefly
from stn._base.redaction import without_secrets
from stn.training._config.schema import PATH_KEYS, Config, Train

# Settings that say where and how fast a run happens, and not what it learns.
INCIDENTAL = (
    *("allow", "recipe", "suggested", "output_dir", "overwrite", "resume"),
    *("tensorboard", "logger", "pictures", "compile", "cuda_graph"),
    *("save.every_seconds", "save.every_steps"),
    *("data.num_workers", "data.eval_batch_size", "data.cache_mb", "data.skip_unreadable"),
    *("data.encoding", "data.download", "data.mirrors", "data.timeout"),
    *("trainer.accelerator", "trainer.strategy", "trainer.profiler"),
    *("trainer.log_every_n_steps", "trainer.enable_progress_bar"),
)
# The data and the number of processes are compared with the checkpoint instead.
_RESUMABLE = (
    *INCIDENTAL,
    *PATH_KEYS,
    *("callbacks", "data.label_column"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
    *("trainer.devices", "trainer.num_nodes", "trainer.gradient_clip_val"),
    *("optimizer.lr", "optimizer.localizer_lr_scale", "optimizer.weight_decay"),
)


def settings_except(config: Mapping[str, Any], keys: Iterable[str], prefix: str = "") -> Config:
    """A config by dotted keys, less what is unset, and less the given keys and sections."""
    flat: Config = {}
    for name, value in config.items():
        if (key := prefix + name) in keys or value is None:
            continue
        flat |= (
            settings_except(value, keys, f"{key}.") if isinstance(value, Mapping) else {key: value}
        )
    return flat


def check_resumable(saved: Train, settings: Train) -> None:
    old, new = (
        settings_except(without_secrets(each.model_dump(warnings=False)), _RESUMABLE)
        for each in (saved, settings)
    )
    changes = [
        f"{key} from {old.get(key)} to {new.get(key)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise InputError(
            f"a resumed run cannot change {list_briefly(changes, 3)}; resume= alone continues with the "
            "saved settings, of which the length and the learning rates may change"
        )
