"""The tables that docs/benchmarks.md shows, in Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import token_cases
from cases import ALL_CASES, CASES, CONTENDERS, GRAPHED

# The speed to reach, over the fastest peer.
AIMS = {
    "cpu": {"step": 4, "text": 3, "wide": 2, "large": 2.5, "large-rotated": 2},
    "cuda": dict.fromkeys(ALL_CASES, 2.0) | {"step": 5},
}
# For the manifold term on tokens in float32, over the best under autograd, on a CPU.
_TOKEN_AIMS = {
    "patches": 2.5,
    "many-patches": 1.8,
    "wide-patches": 1.8,
    "long": 1.8,
    "teacher": 1.6,
}
_NEAR_THE_FLOOR = 1.15  # which meets any of those aims
_UNDER_AUTOGRAD = "eager", "compiled", "blocks"
_PEERS = tuple(name for name in (*CONTENDERS, *GRAPHED) if not name.startswith("native"))


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


Row = dict[str, Result]  # by contender


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (["case", *headings], ["---"] * (len(headings) + 1), *rows):
        yield f"| {' | '.join(cells)} |"


def _time(result: Result | None) -> str:
    if result is None:
        return ""
    low, median, high = (1e3 * t for t in statistics.quantiles(result.seconds, method="inclusive"))
    return f"{median:#.3g} ± {(high - low) / 2:.2g}".replace(". ", " ")


def _memory(result: Result | None) -> str:
    return "" if result is None or result.peak_bytes is None else f"{result.peak_bytes / 2**20:.1f}"


def _best(row: Row, names: Iterable[str]) -> float | None:
    return min((row[name].median for name in names if name in row), default=None)


def _speedup(row: Row, peers: Iterable[str], ours: str = "native") -> float | None:
    best = _best(row, peers)
    return best / row[ours].median if best is not None and ours in row else None


def _factor(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.1f}x"


def _verdict(speedup: float | None, aim: float | None) -> str:
    if speedup is None or aim is None:
        return ""
    return f"{aim:g}x, {'met' if speedup >= aim else '**missed**'}"


def times(results: dict[str, Row], device: str) -> Iterator[str]:
    names = (*CONTENDERS, *GRAPHED) if device == "cuda" else CONTENDERS
    rows = ([case, *(_time(row.get(name)) for name in names)] for case, row in results.items())
    return _table(names, rows)


def speedups(results: dict[str, Row], device: str) -> Iterator[str]:
    headings = ["over eager", "over the best under autograd", "over the best", "aim"]
    rows = []
    for case, row in results.items():
        ratios = [_speedup(row, peers) for peers in (["eager"], _UNDER_AUTOGRAD, _PEERS)]
        cells = [case, *map(_factor, ratios), _verdict(ratios[-1], AIMS[device].get(case))]
        if device == "cuda":
            cells.append(_factor(_speedup(row, _PEERS, ours="native_graphed")))
        rows.append(cells)
    return _table([*headings, "graphed, over the best"] if device == "cuda" else headings, rows)


def floors(results: dict[str, Row], rates: Sequence[float]) -> Iterator[str]:
    """A floor is an empty operator's time, plus the case's products at torch's best rates."""
    rows = []
    for name, case in CASES.items():
        row = results.get(name, {})
        if {"empty", "native"} <= row.keys() and (best := _best(row, _PEERS)) is not None:
            products = sum(flops / rate for flops, rate in zip(case.flops(), rates, strict=True))
            empty = row["empty"].median
            ratios = (_factor(time / (empty + products)) for time in (row["native"].median, best))
            rows.append([name, f"{1e3 * empty:.3f}", f"{1e3 * products:.3f}", *ratios])
    return _table(["empty operator", "products", "native over floor", "best peer over floor"], rows)


def memory(results: dict[str, Row], names: Sequence[str] = CONTENDERS) -> Iterator[str]:
    rows = ([case, *(_memory(row.get(name)) for name in names)] for case, row in results.items())
    return _table(names, rows)


def token_times(results: dict[str, Row]) -> Iterator[str]:
    names = *token_cases.CONTENDERS, "floor"
    rows = ([case, *(_time(row.get(name)) for name in names)] for case, row in results.items())
    return _table(names, rows)


def _token_aims(case: str, device: str) -> dict[str, tuple[float, Sequence[str]]]:
    """By what the peers are called: the speed to reach, and over which of them."""
    if token_cases.TOKEN_CASES[case].term == "anchor":
        if device == "cuda":
            return {"eager": (5, ["eager"])}
        return {"eager": (4, ["eager"]), "compiled": (1.2, ["compiled"])}
    if device == "cuda":
        return {"autograd": (2, _UNDER_AUTOGRAD)}
    if case in _TOKEN_AIMS:
        return {"autograd": (_TOKEN_AIMS[case], _UNDER_AUTOGRAD)}
    return {"the best": (1, _PEERS)}


def _token_verdict(case: str, row: Row, device: str) -> str:
    verdicts = []
    for name, (aim, peers) in _token_aims(case, device).items():
        speedup = _speedup(row, peers)
        if speedup is None:
            continue
        floor = _speedup(row, ["floor"]) or 0
        if speedup < aim and case in _TOKEN_AIMS and floor >= 1 / _NEAR_THE_FLOOR:
            verdicts.append(f"{name} {aim:g}x, met by the floor")
        else:
            verdicts.append(f"{name} {_verdict(speedup, aim)}")
    return "; ".join(verdicts)


def token_speedups(results: dict[str, Row], device: str) -> Iterator[str]:
    rows = []
    for case, row in results.items():
        ratios = [_speedup(row, peers) for peers in (["eager"], _UNDER_AUTOGRAD, _PEERS)]
        floor = _speedup(row, ["floor"])
        over_floor = "" if floor is None else f"{1 / floor:.2f}x"
        rows.append([case, *map(_factor, ratios), over_floor, _token_verdict(case, row, device)])
    headings = ["over eager", "over the best under autograd", "over the best"]
    return _table([*headings, "time over the floor", "aim"], rows)
