"""The researcher's commands: `run`, `tune`, `reproduce` and `report`."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import MISSING
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.research_output import finish
from perdure.cli.terminal import print_table, printable, progress_bar, say
from perdure.errors import PerdureError, unknown

if TYPE_CHECKING:
    from perdure.formats.results import Group

app = typer.Typer()

WHERE = "Where it runs"
_BY_NAME = inspect.Parameter.KEYWORD_ONLY
PANELS = {"Scenario": "Tasks", "NetworkOptions": "Networks and their training"}


def _option(text: str, panel: str | None = None, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **details)


Out = Annotated[Path, _option("The result folder. What it already holds is not run again.")]
Jobs = Annotated[int | None, _option("Processes on this machine. Default: all cores.", WHERE)]
Device = Annotated[str, _option("cpu (the default), cuda or auto.", WHERE)]
Scheduler = Annotated[str | None, _option("The address of a Dask scheduler.", WHERE)]


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run(context: typer.Context) -> None:
    """Train every combination of heads, methods and learning rates on a sequence of tasks."""
    # Its flags are the attributes of `Experiment`, which only this command may wait to import.
    fixed = [*inspect.signature(_run).parameters.values()][:-1]

    def with_flags(**given: Any) -> None:
        _run(**given)

    vars(with_flags)["__signature__"] = inspect.Signature([*fixed, *_experiment_flags()])
    inner = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    inner.command(help=run.__doc__)(with_flags)
    inner(context.args, prog_name=context.command_path)


def _experiment_flags() -> Iterator[inspect.Parameter]:
    from perdure.bench.running.experiment import Experiment
    from perdure.bench.running.keys import FLAG_SPELLINGS, keys_of

    singular = {name: [f"--{flag}"] for flag, name in FLAG_SPELLINGS.items()}
    for name, key in keys_of(Experiment).items():
        text = key.text.replace("`", "")
        if usual := key.default is not MISSING and key.default:
            text += f" Default: {', '.join(map(str, usual)) if type(usual) is tuple else usual}."
        kind: Any = GenericAlias(list, key.kinds[0]) if key.takes_list else key.kinds[0]
        option = _option(text, PANELS.get(key.owner.__name__), *singular.get(name, ()))
        if name != "scenario":
            annotation = Annotated[kind | None, option]
            yield inspect.Parameter(name, _BY_NAME, default=None, annotation=annotation)


def _run(
    scenario: Annotated[
        str,
        typer.Argument(
            help="permuted, rotated, split, blurry, domains, plasticity, or a TOML file."
        ),
    ],
    out: Out = Path("results"),
    jobs: Jobs = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
    **flags: Any,
) -> None:
    from perdure.bench.running import sweep
    from perdure.bench.running.experiment import Experiment
    from perdure.bench.scenarios.scenario import CHOICES

    given = {name: value for name, value in flags.items() if value is not None}
    if scenario in CHOICES["scenario"]:
        experiment = Experiment.from_keys(given | {"scenario": scenario})
    elif Path(scenario).is_file():
        experiment = Experiment.from_toml(scenario, **given)
    else:
        raise unknown("scenario or file", scenario, [*CHOICES["scenario"], "EXPERIMENT.toml"])
    resources = sweep.Resources(jobs, device, scheduler)
    with sweep.opened(out) as folder, progress_bar() as bar:
        group = sweep.run_into(folder, experiment, resources, bar)
        sweep.publish(folder, group)
    _finish_with(out, [group])


@app.command()
def tune(
    study: Annotated[Path, typer.Argument(help="A TOML file with an experiment and its grids.")],
    out: Out = Path("results"),
    data: Annotated[list[str] | None, _option("Other data than the study names.")] = None,
    jobs: Jobs = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Choose each method's settings on validation rows, and test every method at its best."""
    from perdure.bench.running import sweep
    from perdure.bench.running.tuning import Study, tune_into

    planned = Study.from_toml(study, **({"data": data} if data else {}))
    resources = sweep.Resources(jobs, device, scheduler)
    with sweep.opened(out) as folder, progress_bar() as bar:
        groups = tune_into(folder, planned, resources, bar)
        sweep.publish(folder, *groups)
    _finish_with(out, [group for group in groups if not group.is_search])


def _finish_with(out: Path, groups: list["Group"]) -> None:
    from perdure.formats.results import Section

    saved = f"Saved {out / 'summary.csv'}. For every table and figure: perdure report {out}"
    finish(out, [Section("run", groups[0].title, groups)], saved)


@app.command()
def reproduce(
    names: Annotated[list[str] | None, typer.Argument(help="Presets. Default: all.")] = None,
    out: Out = Path("reproduction"),
    show: Annotated[bool, _option("List the presets, and run nothing.", None, "--list")] = False,
    quick: Annotated[
        bool, _option("A small version. Digits stand in for data not given.", None, "--quick")
    ] = False,
    data: Annotated[
        list[str] | None,
        _option(
            "A local copy or a substitute for mnist, fashion-mnist, kmnist, cifar100, cub200, "
            "cifar100-features or cub200-features. Repeatable.",
            metavar="NAME=PATH",
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None,
        _option("Another backbone for cifar100 or cub200. Repeatable.", metavar="NAME=ENCODER"),
    ] = None,
    seeds: Annotated[int | None, _option("For every setting. Default: the presets' own.")] = None,
    pretrain_epochs: Annotated[
        int | None, _option("For paper 1's extractor. Default: the paper's 200.")
    ] = None,
    jobs: Jobs = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Regenerate the two papers' tables and figures."""
    from perdure.bench.papers.presets import presets

    if show:
        print_table(["Preset", "What it gives"], [[p.name, p.title] for p in presets().values()], 2)
        return

    from perdure.bench.papers import reproduce as presets_runner
    from perdure.bench.reporting import write_report

    with progress_bar() as bar:
        done = presets_runner.reproduce(
            names or (),
            out=out,
            data=_by_name(data, "--data mnist=path/to/mnist"),
            encoders=_by_name(encoder, "--encoder cifar100=timm/resnet18.a1_in1k"),
            seeds=seeds,
            pretrain_epochs=pretrain_epochs,
            quick=quick,
            jobs=jobs,
            device=device,
            scheduler=scheduler,
            progress=bar,
        )
        saved = f"Saved {write_report(out, bar)}." if done.sections else ""
    problems = [f"Could not load {failure}" for failure in done.failures]
    if problems:
        problems.append("Point at a local copy or a substitute with --data NAME=PATH.")
    finish(out, done.sections, saved, problems)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="The --out folder of run, tune or reproduce.")],
    sd: Annotated[
        bool, _option("Give the standard deviation over seeds, not the 95% interval.", None, "--sd")
    ] = False,
    rows: Annotated[
        list[str] | None,
        _option(
            "What the paper's table has down its side: any of method, head, data, memory or a "
            "setting such as lr, with commas between. Default: method."
        ),
    ] = None,
    columns: Annotated[
        list[str] | None, _option("The same, across its top. Default: data,memory.")
    ] = None,
    metric: Annotated[
        str | None,
        _option("Its figure: acc (the default), avg_acc, forgetting, a logged quantity and so on."),
    ] = None,
) -> None:
    """Write one table for a paper, its appendix, the figures, and a page with all of them."""
    from perdure.bench.reporting import write_report

    with progress_bar() as bar:
        page = write_report(folder, bar, sd=sd, rows=rows, columns=columns, metric=metric)
    print(printable(str(page)))
    say("Beside it are tables.tex, appendix.tex, tables.md and figures/.")


def _by_name(pairs: Sequence[str] | None, example: str) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs or ()]
    for name, _, value in split:
        if not value:
            raise PerdureError(f"Say what {name!r} stands in for, as in {example}.")
    return {name.strip(): value for name, _, value in split}
