"""camels-plus: replay that holds each stored embedding in place.

It stores the samples that cover their class, and makes old classes win by a margin. The paper's two
terms are off, since neither clearly added to that on validation data.
"""

from camels_train.methods.camels import Camels


class CamelsPlus(Camels):
    recipe = "camels-plus"
    defaults = {"logit_scale": 8.0, "lr": 6e-4, "lr_schedule": "cosine"}
