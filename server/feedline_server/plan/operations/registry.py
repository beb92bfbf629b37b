"""The table from each transform to its operation.

An entry names a class in this package. Its module is imported only when a pipeline needs it, so that pool processes
start quickly. Most transforms are served by the line of their base class, whose operation finds their arithmetic in a
table of `feedline_server.ops`.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from feedline import transforms as T
from feedline.columns import kinds
from feedline.errors import PipelineError
from feedline.pipeline.steps import Map, MapBatch
from feedline.transforms.audio.waveform import AudioTransform
from feedline.transforms.base import Expression, Function, ImageFunction, ImageTransform, Transform, ValueTransform
from feedline.transforms.functions import SampleCounter
from feedline.transforms.image.boxes import BoxTransform
from feedline.transforms.image.tensor import Layout
from feedline_server.plan.builder import Builder
from feedline_server.plan.column import format_names
from feedline_server.plan.image_objects import may_be_video
from feedline_server.plan.operations.base import Operation

_Factory = Callable[..., Operation[Any]]

# The keys are a kind of step and a class of transforms. A line also serves the subclasses that have none of their own.
# Code outside this package gives its class itself, and not a name.
OPERATIONS: dict[tuple[type, type], str | _Factory] = {
    (Map, Function): "function:SampleFunction",
    (Map, SampleCounter): "flat_map:InnerFunction",
    (Map, ImageFunction): "image_function:ImageCall",
    (Map, ImageTransform): "image:Pixels",
    (Map, T.Decode): "image:Decode",
    (Map, T.ToTensor): "image:ToTensor",
    (Map, Layout): "image:SetLayout",
    (Map, T.Normalize): "image:Normalize",
    (Map, T.RandomErasing): "image:RandomErasing",
    (Map, BoxTransform): "boxes:Sanitize",
    (Map, T.ConvertBoundingBoxFormat): "boxes:ConvertFormat",
    (Map, T.LoadArray): "deep:LoadArray",
    (Map, AudioTransform): "audio:Audio",
    (Map, T.DecodeAudio): "audio:DecodeAudio",
    (Map, T.RandomAudioCrop): "audio:RandomAudioCrop",
    (Map, T.DecodeVideo): "video:DecodeVideo",
    (Map, ValueTransform): "values:Values",
    (Map, T.ReadFile): "values:ReadFile",
    (Map, T.Stack): "values:Stack",
    (Map, T.Truncate): "values:Truncate",
    (Map, Expression): "tables:Compute",
    (Map, T.Lookup): "tables:lookup",
    (Map, T.Fill): "tables:Fill",
    (Map, T.Hash): "tables:OnNulls",
    (Map, T.ChatTemplate): "chat:ChatTemplate",
    (MapBatch, Function): "batch:BatchFunction",
    (MapBatch, ImageFunction): "image_function:BatchImageCall",
    (MapBatch, T.Reshape): "batch:Reshape",
    (MapBatch, T.MixUp): "batch:MixUp",
    (MapBatch, T.CutMix): "batch:MixUp",
    (MapBatch, T.RandomApply): "batch:MixUp",
    (MapBatch, T.RandomChoice): "batch:MixUp",
}
# An image transform that is to act on video uses these lines instead.
CLIP_OPERATIONS: dict[tuple[type, type], str | _Factory] = {
    (Map, ImageFunction): "video:ClipCall",
    (Map, ImageTransform): "video:Pixels",
    (Map, T.ToTensor): "video:ToTensor",
    (Map, Layout): "video:SetLayout",
    (Map, T.Normalize): "video:Normalize",
    (Map, T.RandomErasing): "video:RandomErasing",
}


def resolve(entry: str | _Factory) -> _Factory:
    """Return what an entry of the tables names."""
    return pkgutil.resolve_name(f"{__package__}.{entry}") if isinstance(entry, str) else entry


def import_operations() -> None:
    """Import every operation now, and not on first use."""
    for entry in (*OPERATIONS.values(), *CLIP_OPERATIONS.values()):
        resolve(entry)


def apply_transforms(builder: Builder, step: Map | MapBatch) -> None:
    """Apply each transform of a step to the builder's columns."""
    name, into = step.column, step.into if isinstance(step, Map) else None
    names_column = bool(name or into)
    for transform in step.transforms:
        target = _operation(transform, builder, step, name).apply(name, into)
        # If the step names no column, each transform finds its own, as it would in a separate step.
        name, into = (target if names_column else None), None


def _operation(transform: Transform, builder: Builder, step: Map | MapBatch, name: str | None) -> Operation[Any]:
    ordinal = next(builder.scope.ordinals) if transform.is_random else None
    table = CLIP_OPERATIONS if _is_for_clips(builder, step, transform, name) else OPERATIONS
    for base in type(transform).__mro__:
        if entry := table.get((type(step), base)):
            return resolve(entry)(transform, builder, step, ordinal)
    what = "single samples" if isinstance(step, Map) else "batches"
    raise PipelineError(f"{transform.label} is not a transform that this worker can run on {what}.")


def _is_for_clips(builder: Builder, step: Map | MapBatch, transform: Transform, name: str | None) -> bool:
    """Return whether this is an image transform that is to act on video. `name` is the column that it is given."""
    if not isinstance(step, Map) or not isinstance(transform, ImageTransform | ImageFunction):
        return False
    if name:
        return (column := builder.peek(name)) is not None and may_be_video(column)
    columns = builder.columns | builder.chosen_extras()
    images = [each for each, column in columns.items() if column.is_image and not column.follows]
    clips = [each for each, column in columns.items() if column.kind == kinds.Video()]
    if images and clips:
        raise PipelineError(
            f"{transform.label} takes a column that holds images or clips, and several do: "
            f"{format_names(images + clips)}. Name one with map(column=)."
        )
    if images:
        return False
    # An array of four axes that nothing declares is taken only if no other column could be meant.
    has_other = any(column.may_be_image for column in columns.values())
    return any(column.holds(kinds.Video) or (may_be_video(column) and not has_other) for column in columns.values())
