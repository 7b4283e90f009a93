"""Getting the tokens of the pretrained models that users bring, and nothing more.

The models are known by their attributes, so that none of their libraries is imported.
"""

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from camels_ext import _tokens
from camels_ext._native import torch_internals
from camels_ext._tokens import Embedded
from camels_ext.replay import evaluating

_SETTINGS = "settings"


class Reader:
    """Runs one kind of model as far as its last tokens.

    Attributes:
        has_own_embedding: Whether the model's product is one embedding for each sample.
    """

    has_own_embedding = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def storable(self, x: Any) -> Any:
        """A user's batch of inputs, in the form that the memory keeps."""
        return x

    def __call__(self, x: Any) -> Embedded:
        raise NotImplementedError


def reader_of(encoder: nn.Module) -> Reader | None:
    """None for a model of no known kind."""
    model: Any = encoder
    while True:
        model = torch_internals.uncompiled(model)
        if not isinstance(model, nn.parallel.DistributedDataParallel):
            break
        model = model.module
    if hasattr(model, "preprocess") and hasattr(model, "default_prompt_name"):
        return _SentenceTransformer(model)
    if hasattr(model, "base_model_prefix") and hasattr(model, "main_input_name"):
        return _HuggingFace(model)
    if hasattr(model, "forward_features") and hasattr(model, "num_prefix_tokens"):
        return _Timm(model)
    if hasattr(model, "class_token") and hasattr(model, "encoder"):
        return _Torchvision(model)
    return None


def _padded_last(x: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the padding behind the tokens, and cuts off what no row needs.

    A token then has the same position in every batch, whichever side the tokenizer pads.
    """
    mask = x.get("attention_mask")
    if "input_ids" not in x or not isinstance(mask, Tensor) or mask.ndim != 2:
        return dict(x)
    longest = max(int(mask.count_nonzero(dim=1).max()), 1)
    places = _tokens.padding_last(mask)[:, :longest]
    return {
        key: _tokens.take(part, places) if _is_for_each_token(part, mask) else part
        for key, part in x.items()
    }


def _is_for_each_token(part: Any, mask: Tensor) -> bool:
    return isinstance(part, Tensor) and part.ndim in (2, 3) and part.shape[:2] == mask.shape


def _as_one_token(rows: Tensor) -> Embedded:
    """For a model that turns out to have no tokens."""
    return Embedded(rows, rows[:, None])


def _with_class_token(tokens: Tensor) -> Embedded:
    """A vision transformer's first token is its class token, where it has one."""
    return Embedded(tokens[:, 0], tokens, rows_are="class tokens")


class _HuggingFace(Reader):
    """A model of `transformers`, with or without PEFT's adapters."""

    def storable(self, x: Any) -> Any:
        if isinstance(x, list) and x and isinstance(x[0], str):
            raise TypeError(
                "this model takes no strings: store a batch such as "
                'tokenizer(texts, padding=True, truncation=True, return_tensors="pt")'
            )
        if isinstance(x, Tensor):
            x = {self.model.main_input_name: x}
        elif isinstance(x, tuple | list):
            x = dict(zip(inspect.signature(self._plain().forward).parameters, x, strict=False))
        if not isinstance(x, Mapping) or "input_ids" not in x:
            return x
        x = dict(x)
        if "attention_mask" not in x:
            x["attention_mask"] = [self._mask_of(torch.as_tensor(ids)) for ids in x["input_ids"]]
        return {key: _stacked(part) for key, part in x.items()}

    def _mask_of(self, ids: Tensor) -> Tensor:
        """Leaves out the padding token at either end. Between texts it may be a real token."""
        token = getattr(self.model.config, "pad_token_id", None)
        is_text = torch.ones_like(ids) if token is None else (ids != token).long()
        return is_text.cummax(0).values * is_text.flip(0).cummax(0).values.flip(0)

    def _plain(self) -> Any:
        """The model inside FSDP's and PEFT's wrappers. It has the adapters in its layers."""
        model = self.model.module if hasattr(self.model, "check_is_root") else self.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _runs_only_whole(self) -> bool:
        """FSDP gathers weights, and PEFT adds a learned prompt, in the outermost forward."""
        adapters = getattr(self.model, "active_peft_config", None)
        is_sharded = hasattr(self.model, "reshard") or hasattr(self.model, "check_is_root")
        return is_sharded or getattr(adapters, "is_prompt_learning", False)

    def __call__(self, x: Any) -> Embedded:
        x, plain = _padded_last(x), self._plain()
        if self._runs_only_whole():
            options = {"output_hidden_states": True, "logits_to_keep": 1}
            output = self.model(**_taken_by(plain, x | options), return_dict=True)
        else:
            is_split = getattr(plain.config, "is_encoder_decoder", False)
            trunk = plain.get_encoder() if is_split else plain.base_model
            output = trunk(**_taken_by(trunk, x), return_dict=True)
        states = last_states(output)
        if states is None:
            raise TypeError(
                f"{type(plain).__name__} gives no hidden states of its own. Say where its "
                "embeddings are, as in embedding=lambda output, x: output.image_embeds."
            )
        if states.ndim > 3:  # a convolution's map
            return _as_one_token(states.flatten(2).mean(dim=2))
        if "input_ids" in x:
            mask = x["attention_mask"] != 0
            states = states[:, -mask.shape[1] :]  # without a learned prompt
            return Embedded(_tokens.mean_of(states, mask), states, mask)
        # The mask of a sound is that of its samples, and does not say which states are padding.
        return (
            _as_one_token(states.mean(dim=1))
            if "attention_mask" in x
            else _with_class_token(states)
        )


def last_states(output: Any) -> Tensor | None:
    """The last hidden states in an output of Hugging Face's."""
    given = output if isinstance(output, Mapping) else {}
    for name in ("encoder_last_hidden_state", "last_hidden_state"):
        if isinstance(states := given.get(name), Tensor):
            return states
    layers = given.get("hidden_states")
    return None if layers is None else layers[-1]


def _stacked(part: Any) -> Any:
    """What a tokenizer gives as lists of numbers becomes a tensor. The mask tells the padding."""
    if isinstance(part, list) and part and isinstance(part[0], list | Tensor):
        return pad_sequence([torch.as_tensor(row) for row in part], batch_first=True)
    return part


def _taken_by(model: nn.Module, x: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what only a head takes, such as labels, and turns the cache off."""
    names = {*inspect.signature(model.forward).parameters, "output_hidden_states"} - {"labels"}
    return {key: part for key, part in (x | {"use_cache": False}).items() if key in names}


class _SentenceTransformer(Reader):
    """It takes a list of texts, or the features that its ``preprocess`` made of them."""

    has_own_embedding = True

    def storable(self, x: Any) -> Any:
        if not isinstance(x, Mapping):
            return x
        # Features hold settings of the whole batch, such as a prompt's length. Each row gets them.
        settings = {key: part for key, part in x.items() if isinstance(part, str | int)}
        parts = {key: part for key, part in x.items() if key not in (*settings, *_OUTPUTS)}
        rows = len(next(iter(parts.values())))
        return parts | {_SETTINGS: [json.dumps(settings)] * rows}

    def __call__(self, x: Any) -> Embedded:
        if isinstance(x, Mapping):
            output = self._of_features(_padded_last(x))
        else:
            prompt = self.model.prompts.get(self.model.default_prompt_name)
            features = _padded_last(self.model.preprocess(list(x), prompt=prompt))
            for key, part in features.items():
                features[key] = part.to(self.model.device) if isinstance(part, Tensor) else part
            output = self.model(features)
        rows, tokens = output["sentence_embedding"], output.get("token_embeddings")
        mask = output.get("attention_mask")
        if tokens is None or mask is None or not _is_for_each_token(tokens, mask):
            return _as_one_token(rows)
        return Embedded(rows, tokens, mask != 0, "sentences")

    def _of_features(self, x: dict[str, Any]) -> dict[str, Tensor]:
        """Rows that share their settings share a pass."""
        settings, outputs, order = x.pop(_SETTINGS), [], []
        for own in dict.fromkeys(settings):
            rows = [row for row, each in enumerate(settings) if each == own]
            outputs.append(self.model({k: part[rows] for k, part in x.items()} | json.loads(own)))
            order += rows
        places = torch.tensor(order).argsort()
        names = (name for name in (*_OUTPUTS, "attention_mask") if name in outputs[0])
        return {name: torch.cat([output[name] for output in outputs])[places] for name in names}


# The model writes these into the features that it is given.
_OUTPUTS = "sentence_embedding", "token_embeddings"


class _Timm(Reader):
    def __call__(self, x: Any) -> Embedded:
        if hasattr(self.model, "reshard"):  # FSDP gathers weights in forward
            return _with_class_token(_output_of(self.model.norm, self.model, x))
        states = self.model.forward_features(x)
        if states.ndim == 3:
            return _with_class_token(states)
        return _as_one_token(self.model.forward_head(states, pre_logits=True))


class _Torchvision(Reader):
    def __call__(self, x: Any) -> Embedded:
        return _with_class_token(_output_of(self.model.encoder, self.model, x))


def _output_of(part: nn.Module, model: nn.Module, x: Any) -> Tensor:
    """What ``part`` gives when the whole model is called."""
    outputs: list[Tensor] = []
    with part.register_forward_hook(lambda _, __, output: outputs.append(output)):
        model(x)
    return outputs[-1]


def checkpointed_layers(encoder: nn.Module) -> list[nn.Module]:
    """The layers for which Hugging Face's gradient checkpointing is on."""
    flagged = [part for part in encoder.modules() if vars(part).get("gradient_checkpointing")]
    inner = set(flagged)
    return [part for part in flagged if inner.isdisjoint(list(part.modules())[1:])]


@contextlib.contextmanager
def checkpointing(layers: list[nn.Module]) -> Iterator[None]:
    """Hugging Face checkpoints only in training mode. This does it in eval mode."""

    def forward(layer: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
        def evaluated(*args: Any) -> Any:
            with evaluating(layer):  # also when backward runs it again
                return own(*args, **kwargs)

        return checkpoint(evaluated, *args, use_reentrant=False)

    replaced = {layer: vars(layer).get("forward") for layer in layers}
    for layer in layers:
        vars(layer)["forward"] = functools.partial(forward, layer, layer.forward)
    try:
        yield
    finally:
        for layer, before in replaced.items():
            del vars(layer)["forward"]
            if before is not None:  # such as Accelerate's hook for a model on several devices
                vars(layer)["forward"] = before
