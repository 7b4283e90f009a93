"""The head as a module."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, ParamSpec, Self

import torch
from torch import Tensor, nn

from camels_ext import _checks, _ranks
from camels_ext.head import _arguments, _lifelike, _recoding, _sharing, _solution, _state
from camels_ext.head._calibration import Calibration
from camels_ext.head._features import Features
from camels_ext.head._fitting import Fit, Tuning
from camels_ext.head._sums import FIELDS, NO_CLASS, Rows, Sums, outputs_of

_HELD_OUT_SHARE = 1 / 8
_ROWS_AT_ONCE = 2048
_TARGETS = ("classes", "numbers", "tags")  # a state holds the place
_MOST_PACKING = 1e-4  # that may move an eigenvalue, in penalties
_P = ParamSpec("_P")


def _on_lasting_tensors(method: Callable[_P, None]) -> Callable[_P, None]:
    """Tensors made in inference mode could be neither updated nor differentiated through later."""
    return torch.inference_mode(False)(torch.no_grad()(method))


class RidgeHead(nn.Module):
    """Ridge regression on random features of embeddings, for classes, tags or numbers.

    Give it rows with `update`, in any order and any batches, and then call `solve`. The result is
    that of a fit on all rows at once. It keeps sums and no rows, so its size does not grow with the
    data. It has no parameters, computes in float32 whatever it is cast to, and passes gradients on
    to its input. Sums also subtract, add and scale: see `remove`, `relabel`, `merge` and `fade`.
    ``copy.copy`` gives an independent head at little cost, to go back to.

    Args:
        in_features: The embeddings' width.
        target: With ``"classes"`` it gives calibrated logits, and with ``"numbers"`` values. With
            ``"tags"`` a row may have several, and each has a logit of its own: see `threshold`.
        parts: The widths of the parts that a row is joined from, such as a text's embedding and a
            table's columns. Each has features of its own, and `solve` weighs them on the held-out
            rows. Each is normalised by itself, or else must have about unit length.
        random_features: More fit finer detail. The bytes grow with their square.
        normalize: Whether to scale each embedding to unit length. Turn it off for the columns of a
            table, and standardise those.
        balance: Whether classes count alike whatever their sizes, as far as a row then counts
            for at most 10. Turn it off where the sizes say how likely each class is.
        drifts: Whether later rows may be unlike earlier ones. The penalty then has a lower limit.
        distributed: Whether `solve` and `carry` sum over the ranks of torch.distributed, if there
            are several. Turn it off for a head that is one rank's own.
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
    distributed = True  # also of a head that was pickled before it had a choice

    def __init__(
        self,
        in_features: int,
        *,
        target: Literal["classes", "tags", "numbers"] = "classes",
        parts: Sequence[int] = (),
        random_features: int = 3072,
        normalize: bool = True,
        balance: bool = True,
        drifts: bool = False,
        distributed: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.in_features = _checks.check_integer("in_features", in_features, minimum=1)
        self.target = _checks.check_choice("target", target, _TARGETS)
        self.random_features = _checks.check_integer("random_features", random_features, minimum=2)
        self.normalize = bool(normalize)
        self.balance = bool(balance)
        self.drifts = bool(drifts)
        self.distributed = bool(distributed)
        # The state is not held in buffers, which .half() would round and DistributedDataParallel
        # would overwrite in each step. It follows this one to its device.
        self.register_buffer("_place", torch.empty(0), persistent=False)
        self._seed = _checks.check_integer("seed", seed)
        parts = _arguments.parts(parts, in_features, random_features)
        self._features = Features.draw(in_features, random_features, self._seed, parts)
        self._sums: Sums | None = None
        self._unshared: Sums | None = None  # of this rank's rows since the last `solve`
        self._fit = Fit(Tuning(uses_cosines=True))

    def extra_repr(self) -> str:
        names = "in_features", "target", "random_features", "normalize", "balance", "drifts"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    @property
    def regularization(self) -> float:
        """The penalty on the squared weights that `solve` chose."""
        self._solved()
        return self._fit.tuning.penalty

    @property
    def part_weights(self) -> list[float]:
        """What `solve` multiplied each of the ``parts``' features by. The largest is 1."""
        self._solved()
        return self._fit.tuning.part_weights.sqrt().tolist()

    @property
    def threshold(self) -> float:
        """A row has each tag whose probability, the sigmoid of its logit, is at least this.

        It gave the held-out rows the best micro F1.
        """
        self._solved()
        if self._fit.tagging is None:
            raise RuntimeError("this head has no tags")
        return float(self._fit.tagging.threshold)

    @property
    def is_tuned(self) -> bool:
        """Whether the penalty and the trial solution are of today's rows, as after a full solve."""
        return not self._fit.tuning.untuned

    @property
    def rows(self) -> int:
        """How many the sums hold."""
        return 0 if self._sums is None else int(self._sums.rows.sum())

    @property
    def class_sizes(self) -> list[int]:
        """The same for each class."""
        return [] if self._sums is None else self._sums.sizes.sum(dim=0).long().tolist()

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def is_empty(self) -> bool:
        """Whether it has yet to be given a row."""
        return self._sums is None and self._unshared is None and self._fit.solved is None

    @property
    def nbytes(self) -> int:
        """The size of all that it holds."""
        parts = filter(
            None, [self._features, self._sums, self._unshared, *vars(self._fit).values()]
        )
        return sum(getattr(each, "nbytes", 0) for part in parts for each in vars(part).values())

    def _parts(self) -> dict[str, Any]:
        parts = {"features": self._features, "sums": self._sums and self._sums.settled()}
        parts |= {name: getattr(self._fit, name) for name in _state.OF_A_FIT}
        return {name: part for name, part in parts.items() if part is not None}

    def _take_parts(self, state: _state.State) -> None:
        parts = _state.parts(state, self.device)
        self._features, self._sums = parts.pop("features"), parts.pop("sums", None)
        self._fit = Fit(**parts)

    def _follow_device(self) -> None:
        if self._features.projection.device != self.device:
            self._take_parts(_state.flat(self._parts()))
            if (own := self._unshared) is not None:
                self._unshared = Sums(*(getattr(own.settled(), n).to(self.device) for n in FIELDS))

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        for name, value in vars(self).items():
            vars(twin)[name] = value.copy() if isinstance(value, dict | Sums) else value
        twin._features, twin._fit = copy.copy(self._features), copy.copy(self._fit)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Without what a quick solve keeps of its rows."""
        self._parts()
        return vars(self) | {"_fit": replace(self._fit, inverse=None)}

    def _check(self, name: str, z: Tensor) -> None:
        _checks.check_floats(name, z, "(rows, in_features)")
        _checks.check_device(name, z, "the head", self._place)
        if z.shape[1] != self.in_features:
            raise ValueError(f"{name} has {z.shape[1]} columns, and the head {self.in_features}")
        self._follow_device()

    def _check_pair(self, before: Tensor, after: Tensor) -> None:
        for name, z in [("before", before), ("after", after)]:
            self._check(name, z)
            _arguments.check_finite(name, z)
        if len(before) != len(after):
            raise ValueError(f"before has {len(before)} rows, and after {len(after)}")

    def _rows(self, z: Tensor) -> Tensor:
        self._check("z", z)
        return self._features.in_first_coordinates(z, self.normalize)

    def _in_float32(self) -> torch.autocast:
        return torch.autocast(self._place.device.type, enabled=False)

    def _targets(self, name: str, y: Tensor, z: Tensor, lowest: int = 0) -> Tensor:
        if self.target == "classes":
            return _arguments.classes(name, y, z, lowest)
        if self.target == "tags":
            return _arguments.tags(name, y, z)
        known = self._sums or self._unshared
        return _arguments.numbers(name, y, z, known.cross.shape[2] if known else None)

    def _all_sums(self) -> list[Sums]:
        """For a change of them."""
        if self._fit.solved is not None and self._sums is None:
            raise RuntimeError("this head was loaded without its sums, so it can only predict")
        self._follow_device()
        return [sums for sums in (self._sums, self._unshared) if sums is not None]

    @torch.no_grad()
    def is_held_out(self, z: Tensor) -> Tensor:
        """Which rows `update` would hold out: an eighth, chosen by their values alone."""
        with self._in_float32():
            return self._features.tickets(self._rows(z)) < _HELD_OUT_SHARE

    @_on_lasting_tensors
    def update(
        self, z: Tensor, y: Tensor, *, weights: Tensor | None = None, held_out: Tensor | None = None
    ) -> None:
        """Adds rows to the sums. They count from the next `solve`. Bad input changes nothing.

        Args:
            z: Embeddings, of shape (n, in_features).
            y: Classes, numbered from 0, of shape (n,). New ones may come at any time. Or numbers,
                of shape (n,) or (n, outputs). Or 0 and 1 of shape (n, tags), which may grow too:
                earlier rows count as lacking a new tag.
            weights: What each row counts for, by default 1. Only their ratios matter.
            held_out: Replaces `is_held_out`. These rows choose the regularisation and calibrate
                the logits, and are then learned like the rest.
        """
        self._change(z, None, self._targets("y", y, z), weights, held_out)

    @_on_lasting_tensors
    def remove(
        self, z: Tensor, y: Tensor, *, weights: Tensor | None = None, held_out: Tensor | None = None
    ) -> None:
        """Takes rows out of the sums. After the next `solve`, it is as if they had never come.

        Give each as `update` got it, but with its label and its weight as they are now. A class
        that `map_classes` dropped is -1. The head keeps no rows, so it cannot tell whether it has
        these. Any others would spoil it.
        """
        self._change(z, self._targets("y", y, z, NO_CLASS), None, weights, held_out)

    @_on_lasting_tensors
    def relabel(
        self,
        z: Tensor,
        old: Tensor,
        new: Tensor,
        *,
        weights: Tensor | None = None,
        held_out: Tensor | None = None,
    ) -> None:
        """Replaces the targets of rows that it has. The arguments are as for `remove`."""
        labels = self._targets("old", old, z, NO_CLASS), self._targets("new", new, z)
        self._change(z, *labels, weights, held_out)

    def _change(
        self, z: Tensor, old: Tensor | None, new: Tensor | None, weights: Any, held_out: Any
    ) -> None:
        """Takes the rows out under their ``old`` targets, and puts them in under the ``new``."""
        self._all_sums()
        with self._in_float32():
            rows, weights = self._rows(z), _arguments.weights(weights, z)
            _arguments.check_finite("z", rows.square())
            held_out = _arguments.mask(self.is_held_out(z) if held_out is None else held_out, z)
            if len(z) == 0:
                return
            is_shared = not self._has_other_ranks
            if old is not None and is_shared:
                self._check_has(old, held_out)
            sums = (self._sums if is_shared else self._unshared) or self._no_sums()
            sides = [(sign, y) for sign, y in [(-1, old), (1, new)] if y is not None]
            held_out_before = int((self._sums or sums).rows[1])
            can_be_quick = new is not None and is_shared
            self._fit.note_change(len(z) if can_be_quick else math.inf, old is not None)
            for sign, y in sides:
                sums.widen(outputs_of(y))
                sums.count(y, held_out, sign)
            for part, mask in enumerate([~held_out, held_out]):
                for some in filter(len, mask.nonzero()[:, 0].split(_ROWS_AT_ONCE)):
                    features = self._features.in_float64(rows[some])
                    each = [Rows.of(features, y[some], sign * weights[some]) for sign, y in sides]
                    change = each[0].plus(each[1]) if each[1:] else each[0]
                    sums.add(part, change, defer=self._fit.inverse is not None)
                    if self._fit.inverse is not None:
                        self._fit.inverse = self._fit.inverse.plus(change, sums.cross.sum(dim=0))
            setattr(self, "_sums" if is_shared else "_unshared", sums)
            if new is None:
                self._fit.note_change(has_lost_rows=True)
            if old is not None:
                self._fit.uncalibrate(
                    self._features, rows[held_out], old[held_out], held_out_before
                )
            if new is not None:
                self._fit.keep_waiting(self._features, rows[held_out], new[held_out])

    def _check_has(self, y: Tensor, held_out: Tensor) -> None:
        left = self._no_sums() if self._sums is None else self._sums.copy()
        left.widen(0 if y.is_floating_point() else outputs_of(y))
        left.count(y, held_out, -1)
        if (left.rows < 0).any() or (self.target != "numbers" and (left.sizes < 0).any()):
            raise ValueError(
                "the head has fewer such rows: they were not learned, or not like this"
            )

    def _no_sums(self) -> Sums:
        return Sums.zeros(self._features.width, self.device)

    @_on_lasting_tensors
    def map_classes(self, places: Sequence[int]) -> None:
        """Reorders, joins or drops classes. Call `solve` before you predict again.

        Args:
            places: Each class's new number. Those with the same are joined. -1 drops a class. Its
                rows then stay in the sums as rows of no class, and their mean goes. Tags cannot be
                joined, as the sums do not show which rows have both.
        """
        all_sums, mapping = self._all_sums(), torch.tensor(places, device=self.device)
        if self.target == "numbers":
            raise RuntimeError("this head has no classes")
        if self.target == "tags" and (mapping[mapping >= 0].bincount() > 1).any():
            raise ValueError("tags cannot be joined, so places must differ")
        if any(len(mapping) < sums.cross.shape[2] for sums in all_sums) or min(places) < NO_CLASS:
            raise ValueError("places must have a number from -1 on for each class")
        self._fit.note_change()
        for sums in all_sums:
            sums.map_classes(mapping)
        if (waiting := self._fit.waiting) is not None:
            self._fit.waiting = waiting.with_classes_at(mapping)
        self._fit.trial = None

    @_on_lasting_tensors
    def map_numbers(self, scale: float, shift: float) -> None:
        """Makes each target so far ``scale * y + shift``. Call `solve` before you predict again."""
        if self.target != "numbers":
            raise RuntimeError("this head has classes, and not numbers")
        for sums in self._all_sums():
            sums.cross = scale * sums.cross + shift * sums.totals()[:, :, None]
        self._fit.note_change()

    @_on_lasting_tensors
    def fade(self, factor: float) -> None:
        """Multiplies the weight of each row so far, so that later ones count for more."""
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, got {factor}")
        for sums in self._all_sums():
            sums.fade(factor)
        self._fit.fade(factor)

    def has_features_of(self, other: "RidgeHead") -> bool:
        """Whether the two make the same features of a row, as `merge` needs."""
        return self._settings() == other._settings() and self._features.matches(other._features)

    @_on_lasting_tensors
    def merge(self, other: "RidgeHead") -> None:
        """Adds the rows of another head, which stays as it is. They count from the next `solve`.

        Both must have the same arguments, and number their classes alike: see `map_classes`.
        """
        self._all_sums()
        if other._sums is None or other._unshared is not None:
            raise ValueError("the other head has no sums, or has yet to share them in a solve")
        if other.device != self.device or not self.has_features_of(other):
            raise ValueError(
                "the heads differ in their arguments or their device, or one has been carried or "
                "recoded"
            )
        theirs = other._all_sums()[0]
        own = self._sums or self._no_sums()
        if self.target == "numbers" and own.cross.shape[2] not in (0, theirs.cross.shape[2]):
            raise ValueError("the heads have different numbers of outputs")
        self._sums = own.plus(theirs)
        self._fit.merge(other._fit, self._features)

    @property
    def _has_other_ranks(self) -> bool:
        return self.distributed and _ranks.position()[1] > 1

    @_on_lasting_tensors
    def _share(self) -> None:
        own = self._unshared or self._no_sums()
        if new := _sharing.shared(own, self._fit, self._features, self.device):
            self._sums, self._unshared = self._sums.plus(new) if self._sums else new, None

    @contextlib.contextmanager
    def across_ranks(self) -> Iterator[None]:
        """For a head that is not ``distributed``, and that every rank has alike.

        Within the block, each rank gives `update` its own rows. After it, all have them all.
        """
        if self.distributed:
            raise RuntimeError("this head is distributed already: solve shares its rows")
        common, self._fit.waiting, self.distributed = self._fit.waiting, None, True
        try:
            yield
            if self._has_other_ranks:
                self._share()
        except BaseException:
            if self._has_other_ranks:  # which would not expect these rows in a later solve
                self._unshared, self._fit.waiting = None, None
            raise
        finally:
            self.distributed = False
            if common is not None:
                self._fit.keep_waiting(self._features, common.rows, common.y)

    @_on_lasting_tensors
    def solve(self, *, quick: bool = False) -> None:
        """Chooses the regularisation on the held-out rows, fits all rows, and calibrates.

        With several processes, call it on every rank: they all end with the head of all rows.

        Args:
            quick: Keeps a factor as large as the sums. With it, up to 64 rows that were added or
                relabelled take milliseconds each. The penalty and the trial solution then stay,
                until a tenth of the rows is new, or a hundredth has new labels.
        """
        self._follow_device()
        if self._unshared or self._has_other_ranks:
            self._share()
        if self._sums is None or self._sums.totals()[:, -1].sum() <= 0 or not self._sums.rows.any():
            raise ValueError("the head has no rows to solve for: call update first")
        options = self._options()
        with self._in_float32():
            self._sums = self._fit.cleaned(self._sums, options)
            self._fit = self._fit.anew(self._sums, self._features, options, quick)

    def _options(self) -> _solution.Options:
        cosines = self._fit.tuning.uses_cosines
        return _solution.Options(self.target, self.balance, self.normalize, self.drifts, cosines)

    @_on_lasting_tensors
    def prepare(self) -> None:
        """Computes now what a quick solve needs, which a head lacks once it has been loaded."""
        sums, fit = self._sums, self._fit
        if sums is not None and fit.inverse is None and not fit.tuning.unsolved:
            fit.inverse = fit.inverse_of(sums, self._features)

    def _solved(self, trial: bool = False) -> tuple[_solution.Solution, Calibration]:
        solution = self._fit.trial if trial else self._fit.solved
        if solution is None or self._fit.calibration is None:
            raise RuntimeError("the head has not been solved yet: call update, and then solve")
        return solution, self._fit.calibration

    def _answer(self, z: Tensor, trial: bool, with_known: bool) -> tuple[Tensor, Tensor | None]:
        with self._in_float32():
            features = self._features(self._rows(z))
            solution, calibration = self._solved(trial)
            scores = features @ solution.weights
            has_classes, known = self.target != "numbers", None
            if with_known and len(solution.means):
                known = solution.known(features, scores if has_classes else None)
            if (tagging := self._fit.tagging) is not None:
                return tagging.slope * scores + tagging.bias + solution.offsets, known
            if has_classes:
                return solution.logits(scores, calibration.sharpness), known
            return scores + solution.offsets, known

    def forward(self, z: Tensor, *, trial: bool = False) -> Tensor:
        """Logits of shape (n, classes), or values of shape (n, outputs), as of the last `solve`.

        Args:
            z: Embeddings, of shape (n, in_features).
            trial: Use the solution that has not seen the held-out rows, to score it on them.
        """
        return self._answer(z, trial, with_known=False)[0]

    def answer(self, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """What `forward` gives, and for each row a number that is higher the better it is known.

        That is the nearness of the nearest class's mean row, plus half of the best class's score.
        It is None for a state of version 1 without its sums.
        """
        return self._answer(z, False, with_known=True)

    def known_threshold(self, rate: float) -> float | None:
        """About this share of rows like those learned are known less than this.

        None until 20 held-out rows have shown it.
        """
        if not 0 < rate < 1:
            raise ValueError(f"rate must be between 0 and 1, got {rate}")
        return self._solved()[1].threshold(rate)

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
            old, new = (self._features.scaled(z, self.normalize) for z in (before, after))
            self._features.carry(old, new, _ranks.summed if self.distributed else torch.clone)

    def _check_settled(self) -> None:
        self._follow_device()
        if self._features.coordinates.numel():
            raise RuntimeError("a head that has been carried cannot change its inputs")
        if self._fit.waiting or self._unshared:
            raise RuntimeError("the head has rows that wait for solve: call that first")

    @_on_lasting_tensors
    def change_inputs(self, before: Sequence[str], after: Sequence[str]) -> None:
        """Adds, reorders or drops inputs, which it tells apart by their names.

        A new input counts as 0 in all earlier rows, and its random features depend on its name and
        the seed alone. That is exact, and so is dropping an input that was always 0. With
        ``parts``, a new input joins the last.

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
        if list(before) == list(after):
            return
        places = torch.tensor([known.get(name, -1) for name in after], device=self.device)
        features = self._features.change_inputs(places, after, self._seed)
        self.in_features = len(after)
        if self._sums is not None:
            self._sums = self._sums.taken(features)
        self._fit.solved = self._fit.solved and self._fit.solved.taken(features)
        self._fit.trial = self._fit.trial and self._fit.trial.taken(features)
        self._fit.note_change()

    @_on_lasting_tensors
    def recode(self, before: Tensor, after: Tensor, like: "RidgeHead | None" = None) -> None:
        """Changes the sums to about what they would be had all rows been coded in another way.

        Use it when a table's scales change. It needs none of the earlier rows, only rows that are
        spread like them, which may be made up. Call `solve` before you predict again.

        Args:
            before: Such rows in the old coding. Take six times `random_features` of them.
            after: The same rows in the new coding.
            like: A head with the same inputs whose features it is to take, for a `merge`.
        """
        self._check_settled()
        self._check_pair(before, after)
        if self._sums is None:
            raise RuntimeError("the head has no sums to recode")
        with self._in_float32():
            old, new = (self._features.scaled(z, self.normalize) for z in (before, after))
            features = self._features.shifted((new - old).mean(dim=0))
            if like is not None:
                if like._settings() != self._settings() or like._features.width != features.width:
                    raise ValueError("like must be a head with the same arguments")
                features = like._features
                new = features.scaled(after, self.normalize)
            self._sums = _recoding.recoded(self._sums, self._features, features, old, new)
            self._features = features
        self._fit.trial = None
        self._fit.note_change(is_recoded=True)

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
        gram = self._sums.corner(self.in_features + 1).sum(dim=0)
        moments = gram / gram[-1, -1]
        mean = moments[:-1, -1]
        return mean, moments[:-1, :-1] - mean.outer(mean)

    def _settings(self) -> list[int]:
        return [self.in_features, self.random_features, _TARGETS.index(self.target), self.normalize]

    def compact_state_dict(self) -> dict[str, Tensor]:
        """`state_dict`, with the sums at half their size if the penalty dwarfs that rounding."""
        state = dict(self.state_dict())
        sums, most = self._sums, _MOST_PACKING * self._fit.tuning.penalty
        if sums is not None and self._unshared is None and sums.packing_error() <= most:
            state["sums.grams"], state["sums.units"] = sums.packed()
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._follow_device()
        parts = self._parts()
        if self._unshared is not None:
            warnings.warn(
                "The head's state lacks the other ranks' latest rows. Call solve before saving.",
                stacklevel=1,
            )
            parts["sums"] = (self._sums or self._no_sums()).plus(self._unshared)
        destination[f"{prefix}format_version"] = torch.tensor(_state.VERSION)
        destination[f"{prefix}settings"] = torch.tensor(self._settings())
        destination.update({prefix + key: tensor for key, tensor in _state.flat(parts).items()})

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
        if (version := int(own.get("format_version", 1))) > _state.VERSION:
            error_msgs.append(f"the head's state has version {version}: upgrade camels-ext")
            return
        own = _state.current(own, self.in_features)
        keys = _state.expected_keys(own)
        unexpected_keys += [prefix + key for key in own if key not in keys]
        if missing := sorted(keys - set(own)):
            missing_keys += [prefix + key for key in missing]
        elif own["settings"].tolist() != self._settings():
            error_msgs.append(
                "the state is of a head with other in_features, random_features, target or "
                f"normalize: {own['settings'].tolist()}, against {list(map(int, self._settings()))}"
            )
        else:
            self._unshared = None
            self._take_parts(own)
            if version == 1 and self._sums is not None and (solved := self._fit.solved) is not None:
                solved.means, solved.metric = _solution.centres(
                    self._sums, _solution.ALL, self._features.linear, self._options()
                )
