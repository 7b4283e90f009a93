"""The bodies of requests and of responses. Their descriptions make the OpenAPI page."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema

_LONGEST_NAME = 1000


def _checked_label(label: Any) -> Any:
    if not isinstance(label, str | int | float):
        raise ValueError("a label must be a string or a number")
    if isinstance(label, str) and len(label) > _LONGEST_NAME:
        raise ValueError(f"a label may have at most {_LONGEST_NAME:,} characters")
    if not isinstance(label, str) and not abs(label) < 1e38:
        raise ValueError("a label must be finite, and below 1e38")
    return label


Label = Annotated[
    Any, AfterValidator(_checked_label), WithJsonSchema({"type": ["string", "number"]})
]


def _checked_labels(given: Any) -> Any:
    return list(map(_checked_label, given)) if isinstance(given, list) else _checked_label(given)


_TAGS = {"type": ["string", "number", "array"], "items": {"type": ["string", "number"]}}
LabelOrTags = Annotated[Any, AfterValidator(_checked_labels), WithJsonSchema(_TAGS)]
_INPUTS = (
    "What the model takes: texts, objects with a table's columns, image files in base64, or "
    "arrays of numbers. An object's images are in base64 too. No string is ever taken for a "
    "path."
)


def _with_example(example: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [example]})


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Predict(Body):
    model_config = _with_example({"inputs": ["Where is my card?"]})

    inputs: list[Any] = Field(min_length=1, description=_INPUTS)
    top_k: int | None = Field(None, ge=1, le=100, description="Also list this many best classes.")
    reject: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Answer null for the least known, and for about this share of familiar inputs.",
    )
    embeddings: bool = Field(False, description="Also give each input's unit embedding.")


class Learn(Body):
    model_config = _with_example({"inputs": ["Where is my card?"], "labels": ["card_arrival"]})

    inputs: list[Any] = Field(min_length=1, description=_INPUTS)
    labels: list[LabelOrTags] | None = Field(
        None, fail_fast=True, description="One for each input, unless objects hold their own."
    )
    weights: list[float] | None = Field(
        None, fail_fast=True, description="What each input counts for."
    )
    known_rows: Literal["auto", "skip", "learn"] | None = Field(
        None, description="For rows that equal learned ones. By default it is as in the run."
    )
    keep_outliers: bool | None = Field(
        None, description="Learn a numeric target even if it is far from all others."
    )


class Forget(Body):
    model_config = _with_example({"inputs": ["Where is my card?"]})

    inputs: list[Any] | None = Field(None, min_length=1, description=_INPUTS)
    labels: list[LabelOrTags] | None = Field(
        None, fail_fast=True, description="They tell apart rows that have equal inputs."
    )
    frozen: bool = Field(False, description="Drop an encoder that has adapted.")
    class_name: Label = Field(
        None, alias="class", description="In the place of inputs, a class to retire."
    )


class Rename(Body):
    model_config = _with_example({"old": "card_arrival", "new": "delivery"})

    old: Label
    new: Label = Field(description="If this class exists, the two are joined.")


class Undo(Body):
    model_config = _with_example({})


class Candidate(BaseModel):
    label: str
    confidence: float


class Answer(BaseModel):
    label: str | None = Field(None, description="Of a classifier. It is null if rejected.")
    confidence: float | None = Field(None, description="Of the label.")
    labels: list[str] | None = Field(None, description="Of a model of tags. Null if rejected.")
    probabilities: dict[str, float] | None = Field(
        None, description="Of each tag, or of the top_k likeliest."
    )
    value: float | None = Field(None, description="For a numeric target. It is null if rejected.")
    known: float | None = Field(None, description="Higher for inputs like those learned.")
    top: list[Candidate] | None = Field(None, description="It is empty if rejected.")
    embedding: list[float] | None = None


class Predictions(BaseModel):
    stage: int = Field(description="The one stage that gave all these answers.")
    predictions: list[Answer]
    warnings: list[str]


class Changed(BaseModel):
    stage: int = Field(description="The run's newest stage, which has been stored.")
    summary: list[str] = Field(description="What the change did.")
    notes: list[str] = Field(description="How the data was read.")
    warnings: list[str]
    record: dict[str, Any] = Field(description="The change's entry in the run's history.")


class Health(BaseModel):
    status: Literal["ok"]
    stage: int


class About(BaseModel):
    stage: int
    takes: Literal["texts", "records", "images", "arrays"]
    columns: list[str] | None = Field(description="The keys of a record.")
    image_columns: list[str] = Field(description="Those of the keys that take a file in base64.")
    shape: list[int] | None = Field(description="Of one array.")
    classes: list[str] | None = Field(description="It is null for a numeric target.")
    tag_threshold: float | None = Field(description="It is null unless the classes are tags.")
    can_change: bool
    limits: dict[str, int]


class Refusal(BaseModel):
    detail: str = Field(description="The cause.")
