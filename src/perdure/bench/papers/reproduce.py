"""Running the presets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from perdure.bench.data.dataset import Dataset
from perdure.bench.extractor import PAPER_EPOCHS
from perdure.bench.papers.data import PaperData
from perdure.bench.papers.presets import Preset, PresetPart, presets
from perdure.bench.papers.traces import trace_of
from perdure.bench.report.summary import write_summary
from perdure.bench.results import ResultFolder
from perdure.bench.running.experiment import Experiment
from perdure.bench.running.sweep import Resources, complete, opened
from perdure.bench.running.tuning import Study, tune_into
from perdure.devices import resolve_device
from perdure.errors import PerdureError, unknown
from perdure.formats.results import Group, Section
from perdure.progress import Progress, silent

QUICK_SEEDS, QUICK_TASKS, QUICK_EXAMPLES = 2, 3, 100
QUICK_NOTE = (
    f"A quick run: at most {QUICK_TASKS} tasks of {QUICK_EXAMPLES} examples, with no backbone. It "
    "shows that the preset works, and its figures cannot be compared with published ones."
)


@dataclass(frozen=True)
class Reproduction:
    """The sections that were made, and why any part of them had to be left out."""

    sections: list[Section]
    failures: list[str]


def reproduce(
    names: str | Sequence[str] = (),
    *,
    out: str | Path,
    data: Mapping[str, str | Path] | None = None,
    encoders: Mapping[str, str] | None = None,
    seeds: int | None = None,
    pretrain_epochs: int | None = None,
    quick: bool = False,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Reproduction:
    """Run the named presets, or all of them, doing only what the folder `out` lacks.

    Args:
        data: for `mnist`, `fashion-mnist`, `kmnist`, `cifar100` or `cub200`, a local copy or a
            substitute. `cifar100-features` and `cub200-features` replace paper 2's features alone.
        encoders: for `cifar100` or `cub200`, an encoder to use instead of paper 2's.
        seeds: the number of seeds for every setting, instead of the presets' own.
        pretrain_epochs: for paper 1's extractor. The default is the paper's 200.
        quick: a small version, which uses the embedded digits for all data that is not given.
        jobs, device, scheduler: as in `Resources`.

    A data set that cannot be had does not stop the rest; see `Reproduction.failures`.
    """
    known = presets()
    names = [names] if isinstance(names, str) else list(names or known)
    for name in names:
        if name not in known:
            raise unknown("preset", name, known)
    if seeds is not None and seeds < 1:
        raise PerdureError(f"seeds must be at least 1, not {seeds}.")
    resources = Resources(jobs, device, scheduler)
    epochs = (1 if quick else PAPER_EPOCHS) if pretrain_epochs is None else pretrain_epochs
    local, sections = resolve_device(resources.local_device), []
    with opened(out) as folder:
        sources = PaperData(data or {}, encoders or {}, epochs, folder.path, quick, local, progress)
        runner = _PresetRunner(
            folder, sources, resources, seeds or (QUICK_SEEDS if quick else None)
        )
        for name in dict.fromkeys(names):
            section = replace(runner.run(known[name]), position=1 + list(known).index(name))
            if section.groups or section.traces:
                folder.save_section(section)
                sections.append(section)
        write_summary(folder)
    return Reproduction(sections, list(dict.fromkeys(runner.failures)))


@dataclass
class _PresetRunner:
    folder: ResultFolder
    sources: PaperData
    resources: Resources
    seeds: int | None
    failures: list[str] = field(default_factory=list)

    def run(self, preset: Preset) -> Section:
        section = Section(preset.name, preset.title, figure=preset.figure)
        section.notes.extend([QUICK_NOTE] if self.sources.quick else [])
        if preset.traces:
            self._add_traces(preset, section)
        else:
            self._add_groups(preset, section)
        return section

    def _load(
        self, name: str, section: Section, *backbone: Any
    ) -> tuple[Dataset, list[str]] | None:
        try:
            return self.sources.load(name, *backbone)
        except PerdureError as error:
            self.failures.append(f"{name}: {error}")
            section.notes.append(f"What needs {name} is left out, since it could not be loaded.")
            return None

    def _add_traces(self, preset: Preset, section: Section) -> None:
        first, second = (self._load(name, section) for name in preset.data)
        if first and second:
            section.notes.extend(first[1] + second[1])
            earlier = [trace for saved in self.folder.sections() for trace in saved.traces]
            examples = QUICK_EXAMPLES if self.sources.quick else None
            for done, entry in enumerate(preset.traces, 1):
                work = (entry, first[0], second[0], self.seeds or 10, examples)
                section.traces.append(trace_of(str(preset.figure), *work, earlier))
                self.sources.progress(preset.name, done, len(preset.traces))

    def _add_groups(self, preset: Preset, section: Section) -> None:
        parts, work = [], []
        for part in preset.parts():
            backbone = [] if self.sources.quick else map(part.keys.get, ["backbone", "image_size"])
            if loaded := self._load(part.keys["data"], section, *backbone):
                experiment = Experiment.from_keys(self._fitted(part.keys, loaded[0]))
                parts.append((part, experiment, *loaded))
                work += [] if part.search else [(experiment, loaded[0])]
        untuned = iter(
            complete(self.folder, work, self.resources, self.sources.progress, preset.name)
        )
        for part, experiment, dataset, notes in parts:
            for group in self._tuned(part, experiment, dataset) if part.search else [next(untuned)]:
                settings = [] if group.is_search else self.folder.results(group)
                published = {
                    key: figures
                    for key, one in zip(group.keys, settings, strict=False)
                    if (
                        figures := preset.published(
                            part, one.settings["method"], one.settings["head"]
                        )
                    )
                }
                title = part.title + ": the search" * group.is_search
                group = replace(group, title=title, published=published, notes=notes + group.notes)
                section.groups.append(group)

    def _fitted(self, keys: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        """The keys with the user's number of seeds, and cut down if the run is a quick one."""
        keys = keys | ({"seeds": self.seeds} if self.seeds else {})
        if not self.sources.quick:
            return keys
        keys |= {"examples": QUICK_EXAMPLES, "first_examples": QUICK_EXAMPLES, "tasks": QUICK_TASKS}
        keys |= {
            "epochs": 1,
            "first_epochs": 1,
            "hidden": 100,
        }
        keys |= dict.fromkeys(["backbone", "adapt", "image_size"])
        keys |= {"steps": QUICK_EXAMPLES // 10} if "steps" in keys else {}
        keys["heads"] = [head.partition(":width")[0] for head in keys["heads"]]
        if dataset.image_shape is None:  # Features stand in for the pictures.
            keys.pop("pad", None)
        if keys["scenario"] == "split":
            keys |= {"classes_per_task": None, "tasks": min(QUICK_TASKS, dataset.n_classes // 2)}
        return keys

    def _tuned(self, part: PresetPart, experiment: Experiment, dataset: Dataset) -> list[Group]:
        """The search for each head's rate, and then the heads at the rates that won."""
        search = dict(part.search or {})
        rates = search.pop("lr")
        if self.sources.quick:
            search, rates = search | {"seeds": QUICK_SEEDS}, rates[1::3]
        study = Study(replace(experiment, data=dataset, lr=rates), search=search)
        return tune_into(self.folder, study, self.resources, self.sources.progress)
