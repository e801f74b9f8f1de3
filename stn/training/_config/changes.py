"""Compares configs, and defines which settings a resumed run may change."""

from collections.abc import Iterable, Mapping
from typing import Any

from stn._base.errors import InputError, list_briefly
from stn._base.redaction import without_secrets
from stn.training._config.schema import PATH_KEYS, Config, Train

# Settings that control or record how a run is started and where it is saved. They are ignored when
# the configs of runs are compared.
BOOKKEEPING_KEYS = ("allow", "recipe", "suggested", "output_dir", "overwrite", "resume")
# Settings that don't affect what the model learns, such as those for logging and for speed.
NON_LEARNING_KEYS = (
    *BOOKKEEPING_KEYS,
    *("tensorboard", "logger", "pictures", "compile", "cuda_graph"),
    *("save.every_seconds", "save.every_steps"),
    *("data.num_workers", "data.eval_batch_size", "data.cache_mb", "data.skip_unreadable"),
    *("data.encoding", "data.download", "data.mirrors", "data.timeout"),
    *("trainer.accelerator", "trainer.strategy", "trainer.profiler"),
    *("trainer.log_every_n_steps", "trainer.enable_progress_bar"),
)
# Settings that a resumed run may change. It is safe to include the data paths and the device
# counts, because a later check makes sure that the data itself and the number of processes are the
# same as in the checkpoint.
_RESUMABLE = (
    *NON_LEARNING_KEYS,
    *PATH_KEYS,
    *("callbacks", "data.label_column"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
    *("trainer.devices", "trainer.num_nodes", "trainer.gradient_clip_val"),
    *("optimizer.lr", "optimizer.weight_decay"),
    *("optimizer.localizer_lr_scale", "optimizer.backbone_lr_scale"),
)


def settings_except(config: Mapping[str, Any], keys: Iterable[str], prefix: str = "") -> Config:
    """Flatten a nested config to a dict with dotted keys, such as `data.root`.

    Settings whose value is None are left out. So are the settings and sections listed in `keys`.
    """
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
            f"a resumed run cannot change {list_briefly(changes, 3)}; to continue with the saved "
            "settings, pass only resume=<run folder>. Some settings may be changed, such as "
            "trainer.max_epochs and optimizer.lr"
        )
