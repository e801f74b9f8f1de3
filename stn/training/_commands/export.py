"""`stn export`: a model as a file that runs without this package."""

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
from stn._checkpoints.opening import about, deployed_model, open_checkpoint, restore_parts
from stn.training._config.command_keys import Export

log = logging.getLogger(__name__)

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def export(config: Mapping[str, Any]) -> Path:
    """Write ONNX or a torch.export program, if it agrees with the model, and return its path.

    `config` comes from `compose(overrides, command="export")`.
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
    network, task = restore_parts(checkpoint, settings.allow)
    if is_onnx and (size := sum(t.nbytes for t in network.state_dict().values())) >= _ONNX_BYTES:
        raise InputError(
            f"the weights take {size / 1e9:.1f} GB, and an ONNX file holds at most 2.1 GB; "
            "export to .pt2 instead"
        )
    model = deployed_model(network, task, checkpoint)
    facts = about(checkpoint) | {"input": _about_input(checkpoint)}
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    axes: dict[int, Any] = {0: torch.export.Dim("batch")}
    probes = [_probe(1, shape), _probe(5, shape)]
    if settings.any_size:
        axes |= dict.fromkeys(range(2, len(shape) + 1), torch.export.Dim.AUTO)
        probes += _of_other_sizes(model, shape)
    # torch would take a batch of 1 for a constant.
    program = {"args": (_probe(2, shape),), "dynamic_shapes": (axes,)}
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
        difference = _difference(model, run, probes)
        if not difference <= settings.tolerance:
            raise InputError(
                f"the exported model differs from the checkpoint's by {difference:.2g}, more than "
                f"tolerance={settings.tolerance}, so {path} was not written"
            )
    log.info("Wrote %s, which matches the model to %.1g", path, difference)
    log.info("It takes float32 (batch, %s) in [0, 1]", ", ".join(map(str, shape)))
    return path


def _about_input(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that another program needs to turn a file into the model's input."""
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
        raise InputError(f"the exporter can't write opset={opset}, and fell back to {written}")
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the exporting machine
    _require_standard(
        [node.op_type for node in proto.graph.node if node.domain not in ("", "ai.onnx")]
    )
    path.write_bytes(proto.SerializeToString())
    try:
        session = onnxruntime.InferenceSession(
            path.read_bytes(), providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # its errors share no other base
        raise InputError(f"ONNX Runtime refuses the file: {first_line(error)}") from error
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_program(
    model: nn.Module, program: dict[str, Any], path: Path, metadata: dict[str, str]
) -> Callable[[Tensor], Tensor]:
    exported = torch.export.export(model, **program)
    targets = [node.target for node in exported.graph.nodes]
    standard = ("aten", "prims", "higher_order")
    _require_standard([str(t) for t in targets if getattr(t, "namespace", "aten") not in standard])
    with path.open("wb") as file:
        torch.export.save(exported, file, extra_files=metadata)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _require_standard(foreign: list[str]) -> None:
    if foreign:
        raise InputError(f"the model uses operators that are not standard: {list_briefly(foreign)}")


def _probe(count: int, shape: list[int]) -> Tensor:
    """Smooth random images: on noise, rounding in a coordinate would pass for a wrong export."""
    generator = torch.Generator().manual_seed(count)
    coarse = torch.rand(count, shape[0], *(max(2, n // 4) for n in shape[1:]), generator=generator)
    mode = "bilinear" if len(shape) == 3 else "trilinear"
    return torch.nn.functional.interpolate(coarse, shape[1:], mode=mode)


def _of_other_sizes(model: nn.Module, shape: list[int]) -> list[Tensor]:
    channels, first, *others = shape
    sizes = [first + 3, *(2 * n + 1 for n in others)], [2 * first, *(n + 2 for n in others)]
    probes = [_probe(2, [channels, *size]) for size in sizes]
    try:
        model(probes[0])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"any_size=true, but the model takes no other: {first_line(error)}"
        ) from error
    return probes


def _difference(model: nn.Module, run: Callable[[Tensor], Tensor], probes: list[Tensor]) -> float:
    """The largest error on shapes other than the traced one, relative to the outputs."""
    errors = []
    with torch.no_grad():
        for images in probes:
            expected = model(images)
            try:
                actual = run(images)
            except Exception as error:  # of a runtime, or of a program's guards
                cause = f"fails on the shape {list(images.shape)}: {first_line(error)}"
                raise InputError(f"the exported model {cause}") from error
            if actual.shape != expected.shape:
                return float("inf")
            errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).max())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's remarks are about its own insides; the file is checked anyway."""
    with (
        warnings.catch_warnings(),
        logging_at(logging.ERROR, "torch.onnx", "onnxscript", "onnx_ir"),
    ):
        warnings.simplefilter("ignore")
        yield
