"""The vision transformers of timm and torchvision."""

from typing import Any

from camels_ext._pretrained.reader import Reader, as_one_token, output_of
from camels_ext._tokens import Embedded


class Timm(Reader):
    def __call__(self, x: Any) -> Embedded:
        if self.is_sharded:
            states, zero = output_of(self.model.norm, lambda: self.model(x))
            return self.of_patches(states + zero)
        states = self.model.forward_features(x)
        if states.ndim == 3:
            return self.of_patches(states)
        return as_one_token(self.model.forward_head(states, pre_logits=True))


class Torchvision(Reader):
    def __call__(self, x: Any) -> Embedded:
        states, zero = output_of(self.model.encoder, lambda: self.model(x))
        return self.of_patches(states + zero if self.is_sharded else states)
