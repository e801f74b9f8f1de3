"""Every key of the commands that have config groups, with its type and range.

Open sections pass their other keys on, to be checked against the signature of what takes them.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from stn._base import settings as v
from stn._base.configs import defaults_in
from stn._base.settings import Section
from stn.data.spec import DataSpec

Config = dict[str, Any]

_TRAIN, _TRAINER = map(defaults_in, ("train", "trainer/default"))


class _Open(Section):
    model_config = ConfigDict(extra="allow")


class Choice(_Open):
    """A model or a task: its name, and its options."""

    name: v.Text | None = None


class Optimizer(_Open):
    """The defaults are those of a `Learner` without a config, which can't know a run's length."""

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


class Trainer(_Open):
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
    """What a `Learner` takes from a config. It keeps the other keys for its checkpoints."""

    model_config = ConfigDict(extra="allow")

    def as_config(self) -> Config:
        """As plain dicts and lists, for storing. `parse` gives the same settings again."""
        return self.model_dump(exclude_unset=True, warnings=False)

    task: Choice = Field(default_factory=Choice)
    data: DataSpec = Field(default_factory=DataSpec)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    loss: Loss = Field(default_factory=Loss)
    compile: Annotated[bool | str, v.expects("true, false or a backend")] = False
    cuda_graph: Annotated[v.Flag | Literal["auto"], v.expects("auto, true or false")] = _TRAIN[
        "cuda_graph"
    ]


class Train(Learning):
    model_config = ConfigDict(extra="forbid")
    groups: ClassVar = ("experiment",)  # chosen, but leaves no key of that name

    model: Choice
    trainer: Trainer
    save: Save = Field(default_factory=Save)
    callbacks: dict[str, v.Options | None] = Field(default_factory=dict)
    logger: v.Options | None = None
    tensorboard: v.Flag = False
    recipe: v.Flag = False  # train.yaml sets it, so `~recipe` turns it off
    suggested: v.Names = Field(default_factory=list)  # the keys whose values the data suggested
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
    data: v.Options = Field(default_factory=dict)  # changes to the checkpoint's
    split: Literal["train", "val", "test", "all"] | None
    output_dir: v.Text | None
    overwrite: v.Flag = False
    mistakes: v.NonNegativeInt
    seed: v.Seed


class Choose(Section):
    data: v.Options  # changes to image_folder's keys
    task: v.Options
    minutes: v.Positive | None
    overwrite: v.Flag = False
    backbones: v.Names
    output_dir: v.Text | None
    seed: v.Seed


# Their values are taken literally on the command line.
PATH_KEYS = (
    *("data.root", "data.val_root", "data.test_root", "data.labels"),
    *("data.image_dir", "data.val_image_dir", "data.test_image_dir"),
)
TEXT_KEYS = frozenset(
    [
        *PATH_KEYS,
        *("data.path_column", "data.label_column", "output_dir", "resume", "checkpoint"),
        *("data.group", "data.group_column", "task.pattern", "init"),
    ]
)
