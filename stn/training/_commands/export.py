"""`stn export`, which writes a model to a file that runs without this package."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.builtins import to_builtins
from stn._base.errors import InputError, first_line, list_briefly
from stn._base.logs import logging_at
from stn._base.outputs import Outputs, output_file
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.opening import (
    deployed_model,
    model_metadata,
    open_checkpoint,
    restore_network_and_task,
)
from stn.training._config.command_keys import Export

log = logging.getLogger(__name__)

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# The size limit for the weights of an ONNX export. The whole file is a protobuf message, which can
# hold at most 2 GiB, and 16 MiB of that is reserved for the graph.
_ONNX_BYTES = 2**31 - 2**24


def export(config: Mapping[str, Any]) -> Path:
    """Export a checkpoint's model as an ONNX file or as a `torch.export` program.

    The file is kept only if its outputs match those of the original model.

    Args:
        config: The result of `compose(overrides, command="export")`.

    Returns:
        The path of the exported file.

    Raises:
        InputError: If a setting or the checkpoint is invalid, if the model cannot be exported, or
            if the outputs differ by more than `tolerance`.

    Examples:
        >>> from stn.training import compose, export
        >>> config = compose(["checkpoint=my_run", "output=model.onnx"], command="export")
        >>> path = export(config)  # doctest: +SKIP
    """
    settings = Export.parse(to_builtins(config))
    path = output_file("output", settings.output, (".onnx", ".pt2"))
    outputs = Outputs(settings.overwrite, [settings.checkpoint])
    outputs.check([path])
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx and (absent := [p for p in _ONNX_PACKAGES if importlib.util.find_spec(p) is None]):
        raise InputError(f"ONNX export needs the onnx extra: pip install {' '.join(absent)}")
    checkpoint = open_checkpoint(settings.checkpoint)
    shape = checkpoint["input_shape"]
    lowest = 20 if len(shape) == 4 else 18
    opset = settings.opset or lowest
    if is_onnx and opset < lowest:
        raise InputError(f"opset must be {lowest} or more for this model, got {opset}")
    network, task = restore_network_and_task(checkpoint, settings.allow)
    if is_onnx and (size := sum(t.nbytes for t in network.state_dict().values())) >= _ONNX_BYTES:
        raise InputError(
            f"the weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2.1 GB; "
            "export to .pt2 instead"
        )
    model = deployed_model(network, task, checkpoint)
    description = model_metadata(checkpoint) | {"input": _describe_input(checkpoint)}
    metadata = {key: json.dumps(value) for key, value in description.items()}
    axes: dict[int, Any] = {0: torch.export.Dim("batch")}
    test_inputs = [_smooth_images(1, shape), _smooth_images(5, shape)]
    if settings.any_size:
        axes |= dict.fromkeys(range(2, len(shape) + 1), torch.export.Dim.AUTO)
        test_inputs += _inputs_of_other_sizes(model, shape)
    # Trace with a batch of 2, because torch would treat a batch size of 1 as a constant.
    program = {"args": (_smooth_images(2, shape),), "dynamic_shapes": (axes,)}
    with outputs.writing(path.parent) as folder, _quiet_exporter():
        scratch = folder / path.name
        try:
            if is_onnx:
                run = _write_onnx(model, program, scratch, metadata, task.output_name, opset)
            else:
                run = _write_program(model, program, scratch, metadata)
        except RuntimeError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"the model cannot be exported: {cause}") from error
        difference = _largest_difference(model, run, test_inputs)
        if not difference <= settings.tolerance:
            raise InputError(
                f"the exported model differs from the checkpoint's by a relative difference of "
                f"{difference:.2g}, more than tolerance={settings.tolerance}, so {path} was not "
                "written"
            )
    log.info(
        "Wrote %s; on random images, its largest relative difference from the model is %.2g",
        path,
        difference,
    )
    log.info("The input is float32, of shape (batch, %s), in [0, 1]", ", ".join(map(str, shape)))
    return path


def _describe_input(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a description of the preprocessing that converts an image file to a model input."""
    (channels, *size), trained = checkpoint["input_shape"], checkpoint["preprocessing"]
    resizing = {
        "stretch": "stretch to the size",
        "pad": "scale to fit within the size, then center on black",
        "crop": "scale to cover the size, then keep the center",
    }
    black, white = trained.get("value_range") or (0, 255)
    return {
        "dtype": "float32",
        "layout": "NCHW" if len(size) == 2 else "NCDHW",
        "channels": {1: "gray (0.299 R + 0.587 G + 0.114 B)", 3: "RGB"}.get(channels, "as stored"),
        "orientation": "upright, by the EXIF tag",
        "size": size,
        "resize": resizing[trained.get("resize") or "stretch"],
        "filter": "bilinear, anti-aliased" if len(size) == 2 else "area, or trilinear to enlarge",
        "scaling": "(value - black) / (white - black), clipped to [0, 1], and nothing else",
        "black": black,
        "white": white,
    }


def _write_onnx(
    model: nn.Module,
    program: dict[str, Any],
    path: Path,
    metadata: dict[str, str],
    output_name: str,
    opset: int,
) -> Callable[[Tensor], Tensor]:
    import onnx
    import onnxruntime

    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"opset must be {newest} or less, got {opset}")
    exported = torch.onnx.export(
        model,
        **program,
        dynamo=True,
        input_names=["images"],
        output_names=[output_name],
        opset_version=opset,
        verbose=False,
    )
    assert exported is not None
    exported.model.metadata_props.update(metadata)
    proto = exported.model_proto
    if (written := exported.model.opset_imports[""]) != opset:
        raise InputError(
            f"the exporter can't write opset={opset}, and fell back to opset {written}; choose "
            "another opset"
        )
    for node in proto.graph.node:
        # Remove stack traces, which reveal paths on the exporting machine.
        del node.metadata_props[:]
    _require_standard_operators(
        [node.op_type for node in proto.graph.node if node.domain not in ("", "ai.onnx")]
    )
    path.write_bytes(proto.SerializeToString())
    try:
        session = onnxruntime.InferenceSession(
            path.read_bytes(), providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # ONNX Runtime's errors have no more specific base class
        raise InputError(f"ONNX Runtime cannot load the export: {first_line(error)}") from error
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_program(
    model: nn.Module, program: dict[str, Any], path: Path, metadata: dict[str, str]
) -> Callable[[Tensor], Tensor]:
    exported = torch.export.export(model, **program)
    targets = [node.target for node in exported.graph.nodes]
    standard = ("aten", "prims", "higher_order")
    _require_standard_operators(
        [str(t) for t in targets if getattr(t, "namespace", "aten") not in standard]
    )
    with path.open("wb") as file:
        torch.export.save(exported, file, extra_files=metadata)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _require_standard_operators(nonstandard: list[str]) -> None:
    if nonstandard:
        raise InputError(
            "the model cannot be exported, because it uses operators that are not standard: "
            f"{list_briefly(nonstandard)}"
        )


def _smooth_images(count: int, shape: list[int]) -> Tensor:
    """Return smooth random images for comparing the exported model with the original.

    Pixel noise would not be suitable. On noise, a rounding error in a sampling coordinate changes
    the output so much that a correct export would look wrong.
    """
    generator = torch.Generator().manual_seed(count)
    coarse = torch.rand(count, shape[0], *(max(2, n // 4) for n in shape[1:]), generator=generator)
    mode = "bilinear" if len(shape) == 3 else "trilinear"
    return torch.nn.functional.interpolate(coarse, shape[1:], mode=mode)


def _inputs_of_other_sizes(model: nn.Module, shape: list[int]) -> list[Tensor]:
    channels, first, *others = shape
    sizes = [first + 3, *(2 * n + 1 for n in others)], [2 * first, *(n + 2 for n in others)]
    test_inputs = [_smooth_images(2, [channels, *size]) for size in sizes]
    try:
        model(test_inputs[0])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"any_size=true was given, but the model accepts only the size {shape[1:]} "
            f"({first_line(error)}); leave out any_size"
        ) from error
    return test_inputs


def _largest_difference(
    model: nn.Module, run: Callable[[Tensor], Tensor], test_inputs: list[Tensor]
) -> float:
    """Return the largest difference between the outputs of `model` and of its export, `run`.

    If the largest absolute value in the model's output is above 1, the difference is divided by
    that value. The shapes of `test_inputs` differ from the shape that the export was traced with.
    """
    errors = []
    with torch.no_grad():
        for images in test_inputs:
            expected = model(images)
            try:
                actual = run(images)
            # Catch any exception, because it may come from ONNX Runtime or from the shape checks of
            # a `torch.export` program.
            except Exception as error:
                cause = f"fails on the shape {list(images.shape)}: {first_line(error)}"
                raise InputError(f"the exported model {cause}") from error
            if actual.shape != expected.shape:
                return float("inf")
            errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).max())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's warnings and log messages.

    They concern only the exporter's internals, and the exported file is verified afterward.
    """
    with (
        warnings.catch_warnings(),
        logging_at(logging.ERROR, "torch.onnx", "onnxscript", "onnx_ir"),
    ):
        warnings.simplefilter("ignore")
        yield
