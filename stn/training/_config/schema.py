"""Defines the type and range of every setting of `stn train`, `stn eval` and `stn choose`.

Some sections accept extra keys. Those keys are checked later, against the signature of the class or
function that receives them.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from stn._base import settings as v
from stn._base.configs import defaults_in
from stn._base.settings import Section
from stn.data.spec import DataSpec

Config = dict[str, Any]

_TRAIN, _TRAINER = map(defaults_in, ("train", "trainer/default"))


class _SectionWithExtras(Section):
    model_config = ConfigDict(extra="allow")


class NamedSection(_SectionWithExtras):
    """The `model` or `task` section: a name, and any options as extra keys."""

    name: v.Text | None = None


class Optimizer(_SectionWithExtras):
    """The `optimizer` section.

    `stn train` takes its defaults from configs/optimizer. The defaults here apply only to a
    `Learner` (the LightningModule) that is created without a config. They must work even if that
    `Learner` does not know the total number of training steps.
    """

    name: v.Text = "adamw"
    lr: v.Positive = 2e-3
    localizer_lr_scale: v.NotNegative = 1.0
    backbone_lr_scale: v.NotNegative | None = None
    weight_decay: v.NotNegative = 0.05
    schedule: Literal["one_cycle", "cosine", "step", "constant"] = "cosine"
    warmup: v.ProperFraction = 0.15


class Loss(Section):
    label_smoothing: v.ProperFraction = _TRAIN["loss"]["label_smoothing"]
    penalty_weight: v.NotNegative = _TRAIN["loss"]["penalty_weight"]


class Save(Section):
    keep: Literal["best", "last"] = "best"
    every_seconds: v.Positive | None = _TRAIN["save"]["every_seconds"]
    every_steps: v.Count | None = None


class Trainer(_SectionWithExtras):
    max_epochs: (
        Annotated[v.Limit | v.NonNegativeInt, v.expects("a positive integer or -1")] | None
    ) = None
    max_steps: v.Limit | None = None
    min_epochs: v.NonNegativeInt | None = None
    min_steps: v.NonNegativeInt | None = None
    max_time: v.Duration | None = None
    num_nodes: v.Count = _TRAINER["num_nodes"]
    accumulate_grad_batches: v.Count = 1
    gradient_clip_val: v.NotNegative | None = None
    log_every_n_steps: v.Count = _TRAINER["log_every_n_steps"]
    enable_progress_bar: v.Flag = _TRAINER["enable_progress_bar"]
    val_check_interval: v.Interval | None = None
    check_val_every_n_epoch: v.Count | None = 1
    limit_train_batches: v.Batches | None = None
    limit_val_batches: v.Batches | None = None
    limit_test_batches: v.Batches | None = None
    fast_dev_run: Annotated[bool | v.NonNegativeInt, v.expects("true, false or a count")] = False


class Learning(Section):
    """The settings that a `Learner` uses.

    Extra keys are accepted. The `Learner` does not use them, but saves them in its checkpoints.
    """

    model_config = ConfigDict(extra="allow")

    def as_config(self) -> Config:
        """Return the settings as plain dicts and lists, from which `parse` can restore them."""
        return self.model_dump(exclude_unset=True, warnings=False)

    task: NamedSection = Field(default_factory=NamedSection)
    data: DataSpec = Field(default_factory=DataSpec)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    loss: Loss = Field(default_factory=Loss)
    compile: Annotated[bool | str, v.expects("true, false or a backend")] = False
    cuda_graph: Annotated[v.Flag | Literal["auto"], v.expects("auto, true or false")] = _TRAIN[
        "cuda_graph"
    ]


class Train(Learning):
    model_config = ConfigDict(extra="forbid")
    # Hydra config groups that are valid on the command line (`experiment=...`), but are not fields
    # of this class. They are listed so that the error for a misspelled key can suggest them.
    groups: ClassVar = ("experiment",)

    model: NamedSection
    trainer: Trainer
    save: Save = Field(default_factory=Save)
    callbacks: dict[str, v.Options | None] = Field(default_factory=dict)
    logger: v.Options | None = None
    tensorboard: v.Flag = False
    # Whether to inspect the data and automatically choose settings that suit it. train.yaml sets
    # this to true. The default here is false, so that deleting the key with `~recipe` on the
    # command line turns the feature off.
    recipe: v.Flag = False
    suggested: v.Names = Field(default_factory=list)  # config keys that were set automatically
    seed: v.Seed = _TRAIN["seed"]
    output_dir: v.Text | None = None
    overwrite: v.Flag = False
    resume: v.Text | None = None
    allow: v.Names = Field(default_factory=list)
    init: v.Text | None = None
    channels_last: v.Flag = _TRAIN["channels_last"]
    pictures: v.Flag = _TRAIN["pictures"]


class Eval(Section):
    checkpoint: v.Text
    allow: v.Names
    trainer: Trainer
    data: v.Options = Field(default_factory=dict)  # overrides of the checkpoint's data settings
    split: Literal["train", "val", "test", "all"] | None
    output_dir: v.Text | None
    overwrite: v.Flag = False
    mistakes: v.NonNegativeInt
    seed: v.Seed


class Choose(Section):
    data: v.Options  # values that override those in configs/data/image_folder.yaml
    task: v.Options
    minutes: v.Positive | None
    device: v.Text = "auto"
    overwrite: v.Flag = False
    backbones: v.Names
    output_dir: v.Text | None
    seed: v.Seed


# PATH_KEYS lists the `data` keys whose values are paths. TEXT_KEYS lists all keys, including those,
# whose values on the command line are read as plain text and not parsed as Hydra syntax.
PATH_KEYS = (
    *("data.root", "data.val_root", "data.test_root", "data.labels"),
    *("data.image_dir", "data.val_image_dir", "data.test_image_dir"),
)
TEXT_KEYS = frozenset(
    [
        *PATH_KEYS,
        *("data.path_column", "data.label_column", "output_dir", "resume", "checkpoint"),
        *("data.group", "data.group_column", "task.pattern", "task.examples", "init"),
    ]
)
