"""Reads presets.toml."""

import tomllib
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from camels_train.config.settings import Settings

# Seeds for searches start here, apart from those that are reported.
_SEARCH = {"seed": 100, "validation": 1 / 6}


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    settings: Settings
    chosen: dict[str, Settings]
    search: dict[str, list[Settings]] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)  # methods with one choice for all benchmarks
    search_settings: Settings = field(default_factory=dict)
    ablations: dict[str, Settings] = field(default_factory=dict)
    published: dict[str, list[float]] = field(default_factory=dict)  # per task, then the average
    only: list[str] = field(default_factory=list)  # the rows to run, if not all
    seeds: int = 3
    bfloat16: bool = False  # whether to train in it, on a device that has it

    def rows(self) -> dict[str, Settings]:
        rows = {name: {**self.settings, "method": name, **own} for name, own in self.chosen.items()}
        for name, ablation in self.ablations.items():
            changes = {key: value for key, value in ablation.items() if key != "row"}
            rows[name] = rows[ablation["row"]] | changes
        return {name: rows[name] for name in self.only or rows}

    def candidates(self, method: str) -> list[Settings]:
        shared = {**self.settings, **_SEARCH, **self.search_settings, "method": method}
        return [shared | candidate for candidate in self.search[method]]


def load_experiments() -> dict[str, list[Benchmark]]:
    text = resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8")
    presets = tomllib.loads(text)

    def entry_of(name: str) -> dict[str, Any]:
        entry = dict(presets["benchmarks"][name])
        if like := entry.pop("like", None):
            original = {key: value for key, value in entry_of(like).items() if key != "search"}
            return original | entry | {"settings": original["settings"] | entry["settings"]}
        return entry

    def benchmark(name: str) -> Benchmark:
        entry = entry_of(name)
        entry["search"] = presets["searches"][entry["search"]] if "search" in entry else {}
        return Benchmark(name=name, **entry)

    return {name: list(map(benchmark, names)) for name, names in presets["experiments"].items()}
