"""A model of `transformers`, with or without PEFT's adapters."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from camels_ext import _tokens
from camels_ext._pretrained.reader import (
    Reader,
    as_one_token,
    is_for_each_token,
    output_of,
    padded_last,
)
from camels_ext._tokens import Embedded
from camels_ext.memory._padding import Padding


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def library_model_in(model: nn.Module) -> nn.Module | None:
    """The model inside PEFT's and FSDP's wrappers, which hand its attributes on.

    None if there is none, or if its forward is the user's own, whose output is then what counts.
    """
    if not hasattr(model, "base_model_prefix"):
        return None
    plain = next(filter(_is_pretrained, model.modules()), None)
    author = "" if plain is None else type(plain).forward.__module__
    return plain if author.startswith("transformers") else None


def _trunk_of(plain: Any) -> nn.Module:
    """The part that gives the last states."""
    trunk: nn.Module = plain.base_model
    if getattr(plain.config, "is_encoder_decoder", False):
        trunk = plain.get_encoder()
    elif trunk is plain or plain.main_input_name not in _arguments(trunk):
        # Some models name their base wrongly, or have a mere wrapper around it.
        inner = list(filter(_is_pretrained, trunk.children()))
        if len(inner) == 1 and plain.main_input_name in _arguments(inner[0]):
            trunk = inner[0]
    return trunk


def last_states(output: Any) -> Tensor | None:
    """The last hidden states in an output of Hugging Face's."""
    given = output if isinstance(output, Mapping) else {}
    for name in ("encoder_last_hidden_state", "last_hidden_state"):
        if isinstance(states := given.get(name), Tensor):
            return states
    layers = given.get("hidden_states")
    return None if layers is None else layers[-1]


class HuggingFace(Reader):
    def __init__(self, model: nn.Module, plain: Any, padding: Padding) -> None:
        super().__init__(model)
        self._plain, self._trunk, self._padding = plain, _trunk_of(plain), padding
        self._inputs = set(_arguments(self._trunk)) - {"labels"}
        if "noise" in self._inputs:
            raise TypeError(
                f"{type(plain).__name__} picks patches at random even in eval mode, so they cannot "
                "be anchored. Load its weights into a plain ViT."
            )

    def storable(self, x: Any) -> Any:
        """A dict of what the trunk takes. Texts are padded tensors with a mask, one to a row."""
        if isinstance(x, list) and x and isinstance(x[0], str):
            raise TypeError(
                "this model takes no strings: store a batch such as "
                "tokenizer(texts, truncation=True)"
            )
        if isinstance(x, Tensor):
            x = {self._plain.main_input_name: x}
        elif not isinstance(x, Mapping):
            x = dict(zip(_arguments(self._plain), x, strict=False))
        inputs = {key: part for key, part in x.items() if key in self._inputs}
        if not inputs:
            raise TypeError(f"the model needs {self._plain.main_input_name}, and got {sorted(x)}")
        if "input_ids" in inputs and "attention_mask" not in inputs:
            inputs = _unpacked(inputs)
            inputs["attention_mask"] = self._mask_of(inputs["input_ids"])
        return {key: _as_tensor(key, part) for key, part in inputs.items()}

    def _mask_of(self, ids: Any) -> Any:
        """Leaves out the padding token at either end. Between texts it may be a real token."""
        if not isinstance(ids, Tensor):
            return [self._mask_of(torch.as_tensor(row)).tolist() for row in ids]
        if not self._padding.can_be_told_from_data("x.input_ids", ids):
            return torch.ones_like(ids)
        is_text = (ids != self._padding.value("x.input_ids", ids)).long()
        return is_text.cummax(-1).values * is_text.flip(-1).cummax(-1).values.flip(-1)

    def __call__(self, x: Any) -> Embedded:
        x = padded_last(self.storable(x))
        states = self._states(x)
        if states.ndim > 3:  # a convolution's map
            return as_one_token(states.flatten(2).mean(dim=2))
        if "input_ids" in x:
            mask = x["attention_mask"] != 0
            states = states[:, -mask.shape[1] :]  # without a learned prompt
            return Embedded(_tokens.mean_of(states, mask), states, mask)
        # The mask of a sound is that of its samples, and does not say which states are padding.
        if "attention_mask" in x:
            return as_one_token(_tokens.mean_of(states, None))
        return self.of_patches(states)

    def _states(self, x: dict[str, Any]) -> Tensor:
        zero: Tensor | float = 0.0
        # PEFT adds a learned prompt in its own forward.
        adapters = getattr(self.model, "active_peft_config", None)
        if self.is_sharded or getattr(adapters, "is_prompt_learning", False):
            x = x | self._options(self._plain, x)
            output, zero = output_of(self._trunk, lambda: self.model(**x))
        else:
            output = self._trunk(**x | self._options(self._trunk, x))
        if (states := last_states(output)) is None:
            raise TypeError(
                f"{type(self._plain).__name__} gives no hidden states of its own. Say where its "
                "embeddings are, as in embedding=lambda output, x: output.image_embeds."
            )
        return states + zero if isinstance(zero, Tensor) else states

    def _options(self, called: nn.Module, x: dict[str, Any]) -> dict[str, Any]:
        """What makes a model give its states, and compute as little else as it can."""
        first = next(iter(x.values()))
        options: dict[str, Any] = {"use_cache": False, "logits_to_keep": 1}
        options["decoder_input_ids"] = first.new_zeros(len(first), 1, dtype=torch.int64)
        taken = {key: options[key] for key in options.keys() & _arguments(called)}
        if self._trunk is self._plain:  # which may end in a head
            taken["output_hidden_states"] = True
        return taken | {"return_dict": True}


def _unpacked(x: dict[str, Any]) -> dict[str, Any]:
    """Gives each text a row of its own, where a collator has packed several into one."""
    positions = x.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return x
    starts = (positions.flatten() == 0).nonzero()[1:, 0].tolist()
    return {
        key: [text.tolist() for text in part.flatten(0, 1).tensor_split(starts)]
        for key, part in x.items()
        if key != "position_ids" and is_for_each_token(part, positions)
    }


def _as_tensor(key: str, part: Any) -> Any:
    """Pads what a tokenizer gives as lists. The mask tells the padding."""
    if not isinstance(part, list):
        return part
    if not all(isinstance(row, list) for row in part):
        raise TypeError(
            f"{key} must be a tensor, or a list of lists with one for each text. A DataLoader "
            "needs a collator of transformers for that."
        )
    return pad_sequence([torch.tensor(row) for row in part], batch_first=True)
