"""The `data` section of a config, as a validated object."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from stn._base import settings as v
from stn._base.configs import defaults_in
from stn.data.preprocessing import Preprocessing

_COMMON = defaults_in("data/_common")
_TestSize = Annotated[v.Size | Literal["val"], v.expects("a fraction below 1, a count or val")]


class CommonKeys(v.Section):
    """The keys under `data` that every data source accepts."""

    name: v.Text | None = None
    batch_size: v.Count = _COMMON["batch_size"]
    eval_batch_size: v.Count = _COMMON["eval_batch_size"]
    num_workers: v.NonNegativeInt = _COMMON["num_workers"]
    val_size: v.Size = _COMMON["val_size"]
    test_size: _TestSize = _COMMON["test_size"]
    min_test_per_class: v.NonNegativeInt = _COMMON["min_test_per_class"]
    split_seed: v.Seed = _COMMON["split_seed"]
    limit: v.Count | None = None
    distortion: v.Named | None = None
    augment: Annotated[v.Named | list[v.Named] | None, v.expects("a name, a section or a list")] = (
        None
    )
    balance: Literal["none", "sqrt", "equal"] | None = None


class DataSpec(CommonKeys):
    """All keys under `data`. Each data source declares which of these keys it accepts."""

    root: v.Text | None = None
    val_root: v.Text | None = None
    test_root: v.Text | None = None
    image_dir: v.Text | None = None
    val_image_dir: v.Text | None = None
    test_image_dir: v.Text | None = None
    group: v.Text | None = None
    group_column: v.Heading | None = None
    copies: Literal["near", "exact", "none"] | None = None
    dataset: v.Text | None = None
    download: v.Flag | None = None
    mirrors: v.Names | None = None
    timeout: v.Positive | None = None
    options: v.Options | None = None
    image_size: Any = None
    channels: v.Count | None = None
    resize: v.Text | None = None
    value_range: Any = None
    form: Literal["sform", "qform"] | None = None
    eight_bit: v.Flag = False
    strict: v.Flag = True
    skip_unreadable: v.Flag | None = None
    cache_mb: v.NotNegative = defaults_in("data/image_folder")["cache_mb"]
    encoding: v.Text | None = None
    path_column: v.Heading | None = None
    label_column: v.Heading | None = None
    target_columns: v.Headings | None = None
    labels: v.Text | None = None
    layout: v.Text | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        """The keys that control preprocessing, as a validated `Preprocessing` object."""
        keys = ("channels", "image_size", "resize", "value_range", "form", "eight_bit", "strict")
        return Preprocessing.parse(**{key: getattr(self, key) for key in keys})


class Request(NamedTuple):
    """The settings that a data source needs to list its samples.

    Attributes:
        spec: The `data` section of the config.
        preprocessing: The settings for reading and converting samples.
        label_headings: The column names to look for first when finding a CSV file's label column.
        all_columns: Whether to read all columns of a CSV file as targets if `spec` names no target
            or label column.
        needs_groups: Whether it is an error if the column or array that `spec.group_column` names
            is missing. It is false if the data is used only to evaluate a model.
    """

    spec: DataSpec
    preprocessing: Preprocessing = Preprocessing()
    label_headings: Sequence[str] = ()
    all_columns: bool = False
    needs_groups: bool = True
