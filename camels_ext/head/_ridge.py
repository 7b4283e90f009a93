"""The head as a module."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec

import torch
from torch import Tensor, nn

from camels_ext import _checks, _ranks
from camels_ext.head import _calibration, _lifelike, _recoding, _sums
from camels_ext.head._features import CONSTANT, Features, take
from camels_ext.head._sums import Sums

_FORMAT_VERSION = 2
_HELD_OUT_SHARE = 1 / 8
_MOST_WAITING, _ROWS_AT_ONCE = 2048, 2048
_MOST_CLASSES = 2**20
_P = ParamSpec("_P")


def _on_lasting_tensors(method: Callable[_P, None]) -> Callable[_P, None]:
    """Tensors made in inference mode could be neither updated nor differentiated through later."""
    return torch.inference_mode(False)(torch.no_grad()(method))


@dataclass
class _Solved:
    """Index 0 is the solution without the held-out rows, and index 1 that of all rows."""

    weights: Tensor  # (2, D, outputs)
    offsets: Tensor  # (2, outputs): -inf for a class that has no rows
    sharpness: Tensor
    penalty: Tensor
    losses: Tensor  # of the held-out rows so far, at each candidate sharpness


@dataclass
class _Waiting:
    """Held-out rows, kept until `solve` has calibrated on them."""

    rows: Tensor
    y: Tensor


class RidgeHead(nn.Module):
    """Ridge regression on random features of embeddings, for classes or for numbers.

    Give it rows with `update`, in any order and any batches, and then call `solve`. The result is
    that of a fit on all rows at once. It keeps sums and no rows, so its size does not grow with the
    data. It has no parameters, computes in float32 whatever it is cast to, and passes gradients on
    to its input.

    Args:
        in_features: The embeddings' width.
        target: With ``"classes"`` it gives calibrated logits, and with ``"numbers"`` values.
        random_features: More fit finer detail. The bytes grow with their square.
        normalize: Whether to scale each embedding to unit length. Turn it off for the columns of a
            table, and standardise those.
        balance: Whether classes count alike whatever their sizes, as far as a row then counts
            for at most 10. Turn it off where the sizes say how likely each class is.
        seed: Seeds the random features. Every rank needs the same.

    Example:
        >>> head = RidgeHead(4, random_features=64)
        >>> for label in (2, 0, 1):  # one class at a time
        ...     z = torch.eye(4)[label] + 0.1 * torch.randn(50, 4)
        ...     head.update(z, torch.full((50,), label))
        >>> head.solve()
        >>> head(torch.eye(4)[:3]).argmax(dim=1)
        tensor([0, 1, 2])
    """

    _place: Tensor

    def __init__(
        self,
        in_features: int,
        *,
        target: Literal["classes", "numbers"] = "classes",
        random_features: int = 3072,
        normalize: bool = True,
        balance: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.in_features = _checks.check_integer("in_features", in_features, minimum=1)
        self.target = _checks.check_choice("target", target, ("classes", "numbers"))
        self.random_features = _checks.check_integer("random_features", random_features, minimum=2)
        self.normalize = bool(normalize)
        self.balance = bool(balance)
        # The state is not held in buffers, which .half() would round and DistributedDataParallel
        # would overwrite in each step. It follows this one to its device.
        self.register_buffer("_place", torch.empty(0), persistent=False)
        self._seed = _checks.check_integer("seed", seed)
        self._features = Features.draw(in_features, random_features, self._seed)
        self._sums: Sums | None = None
        self._unshared: Sums | None = None  # of this rank's rows since the last `solve`
        self._waiting: _Waiting | None = None
        self._solved: _Solved | None = None

    def extra_repr(self) -> str:
        names = "in_features", "target", "random_features", "normalize", "balance"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    @property
    def regularization(self) -> float:
        """The penalty on the squared weights that `solve` chose."""
        return float(self._solution().penalty)

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def is_empty(self) -> bool:
        """Whether it has yet to be given a row."""
        return self._sums is None and self._unshared is None and self._solved is None

    @property
    def nbytes(self) -> int:
        """The size of all that it holds."""
        return sum(t.nbytes for part in self._parts().values() for t in vars(part).values())

    def _parts(self) -> dict[str, Any]:
        names = "features", "sums", "unshared", "waiting", "solved"
        return {name: part for name in names if (part := getattr(self, f"_{name}")) is not None}

    def _follow_device(self) -> None:
        if self._features.projection.device != self._place.device:
            for part in self._parts().values():
                vars(part).update({k: t.to(self._place.device) for k, t in vars(part).items()})

    def _check(self, name: str, z: Tensor) -> None:
        _checks.check_floats(name, z, "(rows, in_features)")
        _checks.check_device(name, z, "the head", self._place)
        if z.shape[1] != self.in_features:
            raise ValueError(f"{name} has {z.shape[1]} columns, and the head {self.in_features}")
        self._follow_device()

    def _check_pair(self, before: Tensor, after: Tensor) -> None:
        for name, z in [("before", before), ("after", after)]:
            self._check(name, z)
            _check_finite(name, z)
        if len(before) != len(after):
            raise ValueError(f"before has {len(before)} rows, and after {len(after)}")

    def _rows(self, z: Tensor) -> Tensor:
        self._check("z", z)
        return self._features.in_first_coordinates(z, self.normalize)

    def _in_float32(self) -> torch.autocast:
        return torch.autocast(self._place.device.type, enabled=False)

    def _targets(self, y: Tensor, z: Tensor) -> Tensor:
        if not isinstance(y, Tensor):
            raise TypeError(f"y must be a torch.Tensor, got {type(y).__name__}")
        found = f"got {y.dtype} of shape {tuple(y.shape)} for {len(z)} rows"
        if self.target == "classes":
            if y.shape != z.shape[:1] or y.is_floating_point():
                raise ValueError(
                    f'y must hold an integer for each row, or target be "numbers": {found}'
                )
            if len(y) and not 0 <= int(y.min()) <= int(y.max()) < _MOST_CLASSES:
                raise ValueError(f"y must number the classes from 0 to at most {_MOST_CLASSES - 1}")
            return y.to(z.device, torch.int64)
        if y.ndim not in (1, 2) or len(y) != len(z):
            raise ValueError(f"y must have the shape (rows,) or (rows, outputs): {found}")
        y = (y[:, None] if y.ndim == 1 else y).to(z.device, torch.float64)
        if (known := self._sums or self._unshared) and known.cross.shape[2] != y.shape[1]:
            raise ValueError(f"y must have {known.cross.shape[2]} outputs, as before: {found}")
        _check_finite("y", y)
        return y

    @torch.no_grad()
    def is_held_out(self, z: Tensor) -> Tensor:
        """Which rows `update` would hold out: an eighth, chosen by their values alone."""
        with self._in_float32():
            return self._features.tickets(self._rows(z)) < _HELD_OUT_SHARE

    @_on_lasting_tensors
    def update(self, z: Tensor, y: Tensor, *, held_out: Tensor | None = None) -> None:
        """Adds rows to the sums. They count from the next `solve`. Bad input changes nothing.

        Args:
            z: Embeddings, of shape (n, in_features).
            y: Classes, numbered from 0, of shape (n,). New ones may come at any time. Or numbers,
                of shape (n,) or (n, outputs).
            held_out: Replaces `is_held_out`. These rows choose the regularisation and calibrate
                the logits, and are then learned like the rest.
        """
        if self._solved is not None and self._sums is None:
            raise RuntimeError("this head was loaded without its sums, so it can only predict")
        with self._in_float32():
            rows, y = self._rows(z), self._targets(y, z)
            _check_finite("z", rows.square())
            held_out = self.is_held_out(z) if held_out is None else torch.as_tensor(held_out)
            if held_out.dtype != torch.bool or held_out.shape != z.shape[:1]:
                raise ValueError(f"held_out must hold a boolean for each of the {len(z)} rows")
            if len(z) == 0:
                return
            held_out, is_shared = held_out.to(z.device), _ranks.position()[1] == 1
            sums = (self._sums if is_shared else self._unshared) or self._no_sums()
            sums.widen(y.shape[1] if y.is_floating_point() else int(y.max()) + 1)
            for part, mask in enumerate([~held_out, held_out]):
                for some in filter(len, mask.nonzero()[:, 0].split(_ROWS_AT_ONCE)):
                    sums.add_rows(part, self._features(rows[some]).double(), y[some])
            setattr(self, "_sums" if is_shared else "_unshared", sums)
            if self.target == "classes":
                self._keep_waiting(rows[held_out], y[held_out])

    def _no_sums(self) -> Sums:
        return Sums.zeros(self._features.width, self._place.device)

    def _keep_waiting(self, rows: Tensor, y: Tensor) -> None:
        if self._waiting is not None:
            rows, y = torch.cat([self._waiting.rows, rows]), torch.cat([self._waiting.y, y])
        kept = self._features.tickets(rows).argsort()[:_MOST_WAITING]
        self._waiting = _Waiting(rows[kept], y[kept])

    def _share(self) -> None:
        new = self._unshared or self._no_sums()
        own = new.cross.shape[2], float(self._features.offsets.double().sum())
        outputs, checksums = zip(*_ranks.gather(lambda: own), strict=True)
        if max(checksums) - min(checksums) > 1e-3:
            raise ValueError("the ranks' heads have different random features: give each one seed")
        if max(outputs):
            new.widen(max(outputs))
            new = Sums(_ranks.summed(new.grams), _ranks.summed(new.cross))
            self._sums, self._unshared = self._sums.plus(new) if self._sums else new, None

    @_on_lasting_tensors
    def solve(self) -> None:
        """Chooses the regularisation on the held-out rows, fits all rows, and calibrates.

        With several processes, call it on every rank: they all end with the head of all rows.
        """
        self._follow_device()
        if self._unshared or _ranks.position()[1] > 1:
            self._share()
        if self._sums is None:
            raise ValueError("the head has no rows to solve for: call update first")
        weights, offsets, penalty = _sums.solve(
            self._sums, CONSTANT, self.target == "numbers", self.balance
        )
        offsets = offsets.repeat(2, 1)
        if self.target == "classes":
            offsets.masked_fill_(self._sums.cross[:, -1].cumsum(dim=0) == 0, -math.inf)
        solved = _Solved(
            weights.float(),
            offsets.float(),
            sharpness=torch.ones_like(offsets[0, 0], dtype=torch.float32),
            penalty=offsets.new_tensor(penalty),
            losses=offsets.new_zeros(_calibration.CANDIDATES),
        )
        if self.target == "classes":
            with self._in_float32():
                self._calibrate(solved)
        self._solved, self._waiting = solved, None

    def _calibrate(self, solved: _Solved) -> None:
        if (waiting := self._waiting) is not None:
            is_learned = solved.offsets[0, waiting.y].isfinite()
            logits = self._outputs(waiting.rows[is_learned], solved, 0)
            solved.losses += _calibration.losses(logits, waiting.y[is_learned])
        solved.losses = _ranks.summed(solved.losses)
        if self._solved is not None:  # rows that met fewer classes say less about today's
            before, now = (each.offsets[1].isfinite().sum() for each in (self._solved, solved))
            solved.losses += self._solved.losses * (before / now) ** 2
        solved.sharpness.fill_(_calibration.best_sharpness(solved.losses))

    def _solution(self) -> _Solved:
        if self._solved is None:
            raise RuntimeError("the head has not been solved yet: call update, and then solve")
        return self._solved

    def _outputs(self, rows: Tensor, solved: _Solved, part: int) -> Tensor:
        scores = self._features(rows) @ solved.weights[part]
        if self.target == "classes":
            scores = solved.sharpness * _calibration.squash(scores)
        return scores + solved.offsets[part]

    def forward(self, z: Tensor, *, trial: bool = False) -> Tensor:
        """Logits of shape (n, classes), or values of shape (n, outputs), as of the last `solve`.

        Args:
            z: Embeddings, of shape (n, in_features).
            trial: Use the solution that has not seen the held-out rows, to score it on them.
        """
        with self._in_float32():
            return self._outputs(self._rows(z), self._solution(), 0 if trial else 1)

    @_on_lasting_tensors
    def carry(self, before: Tensor, after: Tensor) -> None:
        """Follows an encoder that has been trained, so that the sums stay valid.

        From then on, embeddings pass through a linear map that takes ``after`` back to ``before``.
        That works as far as the move was linear, so anchor the encoder while it trains. Call this
        before `update` gets the new embeddings. With several processes, call it on every rank.

        Args:
            before: The embeddings of some inputs before the training. Take those of the task and
                of the replay memory: several times `in_features` of them, if you can.
            after: Those of the same inputs after it.
        """
        self._check_pair(before, after)
        with self._in_float32():
            self._features.carry(
                *(self._features.scaled(z, self.normalize) for z in (before, after))
            )

    def _check_settled(self) -> None:
        self._follow_device()
        if self._features.coordinates.numel():
            raise RuntimeError("a head that has been carried cannot change its inputs")
        if self._waiting or self._unshared:
            raise RuntimeError("the head has rows that wait for solve: call that first")

    @_on_lasting_tensors
    def change_inputs(self, before: Sequence[str], after: Sequence[str]) -> None:
        """Adds, reorders or drops inputs, which it tells apart by their names.

        A new input counts as 0 in all earlier rows, and its random features depend on its name and
        the seed alone. That is exact, and so is dropping an input that was always 0.

        Args:
            before: A name for each of today's inputs.
            after: The names of those that it takes from now on.
        """
        self._check_settled()
        known = {name: place for place, name in enumerate(before)}
        if not len(known) == len(before) == self.in_features:
            raise ValueError(f"before must have {self.in_features} distinct names")
        if not 0 < len(after) == len(set(after)):
            raise ValueError("after must have distinct names, and at least one")
        places = torch.tensor([known.get(name, -1) for name in after], device=self.device)
        features = self._features.change_inputs(places, after, self._seed)
        self.in_features = len(after)
        if self._sums is not None:
            self._sums = self._sums.taken(features)
        if self._solved is not None:
            self._solved.weights = take(self._solved.weights, features, 1)

    @_on_lasting_tensors
    def recode(self, before: Tensor, after: Tensor) -> None:
        """Changes the sums to about what they would be had all rows been coded in another way.

        Use it when a table's scales change. It needs none of the earlier rows, only rows that are
        spread like them, which may be made up. Call `solve` before you predict again.

        Args:
            before: Such rows in the old coding. Take six times `random_features` of them.
            after: The same rows in the new coding.
        """
        self._check_settled()
        self._check_pair(before, after)
        if self._sums is None:
            raise RuntimeError("the head has no sums to recode")
        with self._in_float32():
            old, new = (self._features.scaled(z, self.normalize) for z in (before, after))
            features = self._features.shifted((new - old).mean(dim=0))
            self._sums = _recoding.recoded(self._sums, self._features, features, old, new)
            self._features = features

    @torch.inference_mode(False)
    @torch.no_grad()
    def lifelike(self, z: Tensor, movable: Tensor) -> Tensor:
        """Made-up rows, moved to be spread more like those that it has learned. `recode` gains.

        Args:
            z: The rows. Take as many as for `recode`.
            movable: Booleans of the same shape, for the entries that may change.
        """
        self._check_settled()
        if self._sums is None or self.normalize:
            raise RuntimeError("this needs a head that has its sums, and does not normalize")
        with self._in_float32():
            classes = None
            if self.target == "classes":
                classes = torch.cat([self(some).argmax(dim=1) for some in z.split(_ROWS_AT_ONCE)])
            rows = _lifelike.moved(self._sums, self._features, self._rows(z), classes, movable)
        return rows * self._features.divisor

    def input_moments(self) -> tuple[Tensor, Tensor] | None:
        """The mean and the covariance of all rows so far, scaled as the head scales them.

        None if it has no sums, or has had over 2,048 inputs.
        """
        if self._sums is None or self._features.narrowing.numel():
            return None
        linear = slice(self.random_features, None)
        gram = self._sums.gram(0)[linear, linear] + self._sums.gram(1)[linear, linear]
        moments = gram / gram[-1, -1]
        mean = moments[:-1, -1]
        return mean, moments[:-1, :-1] - mean.outer(mean)

    def _settings(self) -> list[int]:
        return [self.in_features, self.random_features, self.target == "numbers", self.normalize]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._follow_device()
        parts = self._parts()
        if unshared := parts.pop("unshared", None):
            warnings.warn(
                "The head's state lacks the other ranks' latest rows. Call solve before saving.",
                stacklevel=1,
            )
            parts["sums"] = self._sums.plus(unshared) if self._sums else unshared
        destination[f"{prefix}format_version"] = torch.tensor(_FORMAT_VERSION)
        destination[f"{prefix}settings"] = torch.tensor(self._settings())
        for name, part in parts.items():
            destination.update({f"{prefix}{name}.{key}": t for key, t in vars(part).items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if (version := int(own.get("format_version", 1))) > _FORMAT_VERSION:
            error_msgs.append(f"the head's state has version {version}: upgrade camels-ext")
            return
        if version == 1:  # its inputs could not change
            own.setdefault("features.divisor", torch.tensor(math.sqrt(self.in_features)).float())
        kinds = {"features": Features, "sums": Sums, "waiting": _Waiting, "solved": _Solved}
        present = {"features", *(key.partition(".")[0] for key in own)}
        fields = {n: [f.name for f in dataclasses.fields(kinds[n])] for n in present & set(kinds)}
        keys = {"format_version", "settings", *(f"{n}.{f}" for n in fields for f in fields[n])}
        unexpected_keys += [prefix + key for key in own if key not in keys]
        if missing := sorted(keys - set(own)):
            missing_keys += [prefix + key for key in missing]
        elif own["settings"].tolist() != self._settings():
            error_msgs.append(
                "the state is of a head with other in_features, random_features, target or "
                f"normalize: {own['settings'].tolist()}, against {list(map(int, self._settings()))}"
            )
        else:
            self._sums = self._unshared = self._waiting = self._solved = None
            for name in fields:
                tensors = (
                    own[f"{name}.{f}"].to(self._place.device, copy=True) for f in fields[name]
                )
                setattr(self, f"_{name}", kinds[name](*tensors))


def _check_finite(name: str, values: Tensor) -> None:
    if not (is_finite := values.isfinite().all(dim=1)).all():
        raise ValueError(f"row {int(is_finite.int().argmin())} of {name} is not finite")
