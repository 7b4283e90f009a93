"""A model as one ONNX file, with its class names and its preprocessing in the metadata."""

import contextlib
import json
import logging
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.data import InputFormat
from camels_train.data.targets import Tags
from camels_train.errors import UserError, is_out_of_memory, require_extra
from camels_train.predictor import ExportEntry, Predictor
from camels_train.serving.table_graph import FromColumns
from camels_train.store import files

_REJECT_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)


def _for_images(inputs: InputFormat) -> ExportEntry:
    example = torch.zeros(2, *inputs.shape, dtype=torch.uint8)
    framing = {"crop": inputs.crop, "resample": inputs.resample, "levels": inputs.levels}
    about = {"kind": "images", "shape": inputs.shape, **framing}
    return ExportEntry({"images": example}, lambda images: images, about)


def _for_arrays(inputs: InputFormat) -> ExportEntry:
    example = torch.zeros(2, *inputs.shape, dtype=getattr(torch, inputs.dtype or "float32"))
    about = {"kind": "array", "shape": inputs.shape}
    if inputs.centre is None:
        return ExportEntry({"x": example}, lambda x: x, about)
    centre, spread = (torch.tensor(v, dtype=torch.float64) for v in (inputs.centre, inputs.spread))
    return ExportEntry({"x": example}, lambda x: ((x.double() - centre) / spread).float(), about)


def _entry(model: Predictor) -> ExportEntry:
    if entry := model.export_entry():
        return entry
    inputs = model.inputs
    if inputs.columns:
        example = torch.zeros(2, len(inputs.columns), dtype=torch.float64)
        about = {"kind": "table", "columns": inputs.described_columns()}
        convert = nn.Identity() if inputs.is_raw else FromColumns(inputs)
        return ExportEntry({"columns": example}, convert, about)
    return _for_images(inputs) if inputs.as_bytes else _for_arrays(inputs)


class _Graph(nn.Module):
    def __init__(self, model: Predictor, convert: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._convert, self._model = model.network, convert, model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, z, known = self._model.forward(self._convert(*inputs))
        usual = self._model.target.decode(outputs), F.normalize(z)
        return usual if known is None else (*usual, known)


def _thresholds(model: Predictor) -> dict[str, float]:
    try:
        return {str(rate): model.known_threshold(rate) for rate in _REJECT_RATES}
    except UserError:  # it has had too few rows to set one by
        return {}


def _metadata(model: Predictor, entry: ExportEntry, has_known: bool) -> dict[str, str]:
    # Version 2 adds preprocessing by a library, and 3 tags and joined inputs. A file has the lowest
    # that can describe it.
    version = 2 if "library" in entry.preprocessing else 1
    is_new = isinstance(model.target, Tags) or model.inputs.is_joined
    about = {
        "camels_format_version": 3 if is_new else version,
        "classes": model.classes,
        "preprocessing": entry.preprocessing,
    }
    if isinstance(model.target, Tags):
        about["tag_threshold"] = model.target.threshold
    if has_known:
        about["known_thresholds"] = _thresholds(model)
    return {name: json.dumps(value) for name, value in about.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter has much to say about its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _axes(name: str) -> dict[int, str]:
    """Those that vary. Each text of a row has its own length."""
    tokens = re.fullmatch(r"(?:input_ids|attention_mask)(.*)", name)
    return {0: "rows"} | ({1: f"tokens{tokens[1]}"} if tokens else {})


def export(model: Predictor, out: Path, overwrite: bool) -> None:
    require_extra("export", "Exporting", "onnx", "onnxscript")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Replace it with --overwrite, or choose another --out.")
    entry = _entry(model)
    try:
        with _quietly(), torch.no_grad():
            graph, examples = _Graph(model, entry.convert).eval(), tuple(entry.examples.values())
            names = [model.target.answer_name, "embeddings", "known"][: len(graph(*examples))]
            program = torch.onnx.export(
                graph,
                examples,
                input_names=list(entry.examples),
                output_names=names,
                dynamic_shapes=(tuple(map(_axes, entry.examples)),),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        program.model.metadata_props.update(_metadata(model, entry, "known" in names))
        for node in program.model.graph:  # these name the files on this machine
            node.metadata_props.clear()
        content = program.model_proto.SerializeToString()
    except Exception as error:  # an operator that ONNX lacks, or a model of over 2 GB
        if is_out_of_memory(error):
            raise
        cause = textwrap.shorten(str(error.__cause__ or error), 300)
        raise UserError(f"This model cannot be written as one ONNX file: {cause}") from error
    files.write_atomically(out, content)
