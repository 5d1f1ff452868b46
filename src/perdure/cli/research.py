"""The researcher's commands: `run`, `tune`, `reproduce` and `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.research_output import finish
from perdure.cli.terminal import print_table, printable, progress_bar, say
from perdure.errors import PerdureError, unknown

if TYPE_CHECKING:
    from perdure.bench.results import Group

app = typer.Typer()

TASKS, TRAINING, WHERE = "Tasks", "Heads and training", "Where it runs"


def _option(text: str, panel: str | None = None, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **details)


Out = Annotated[Path, _option("The result folder. What it already holds is not run again.")]
Jobs = Annotated[int | None, _option("Processes on this machine. Default: all cores.", WHERE)]
Device = Annotated[str, _option("cpu (the default), cuda or auto.", WHERE)]
Scheduler = Annotated[str | None, _option("The address of a Dask scheduler.", WHERE)]
NOT_EXPERIMENT_KEYS = ("scenario", "out", "jobs", "device", "scheduler")


@app.command()
def run(
    scenario: Annotated[
        str, typer.Argument(help="permuted, rotated, split, blurry, domains, or a TOML file.")
    ],
    out: Out = Path("results"),
    data: Annotated[
        list[str] | None,
        _option(
            "digits, mnist, fashion-mnist, kmnist, cifar100, cub200, a folder or an .npz. For "
            "domains, repeat it for each task."
        ),
    ] = None,
    encoder: Annotated[str | None, _option("A frozen image model, such as timm/resnet18.")] = None,
    image_size: Annotated[int | None, _option("The side that pictures are resized to.")] = None,
    seeds: Annotated[int | None, _option("How many seeds. Default: 10.")] = None,
    first_seed: Annotated[int | None, _option("Where the seeds start. Default: 0.")] = None,
    evaluate: Annotated[
        str | None,
        _option(
            "Cells of the accuracy matrix: final, needed, seen or all. Default: seen for domains "
            "and the class protocol, else needed."
        ),
    ] = None,
    eval_every: Annotated[
        int | None, _option("Also test after every so many batches, for anytime accuracy.")
    ] = None,
    validation: Annotated[
        float | None, _option("Test on this share of the training rows, not on the test rows.")
    ] = None,
    baseline: Annotated[
        str | None, _option("The head or method to pair with. Default: the first.")
    ] = None,
    protocol: Annotated[
        str | None,
        _option(
            "task, domain or class. Default: task for split, class for blurry, else domain.", TASKS
        ),
    ] = None,
    tasks: Annotated[
        int | None, _option("Default: 20 if permuted or rotated, else all.", TASKS)
    ] = None,
    examples: Annotated[
        int | None,
        _option("Training rows per task. Default: 1,000 if permuted or rotated, else all.", TASKS),
    ] = None,
    first_examples: Annotated[int | None, _option("The same, for task 1 alone.", TASKS)] = None,
    classes_per_task: Annotated[int | None, _option("Default: a fifth of them.", TASKS)] = None,
    class_order: Annotated[
        str | None, _option("shuffled (the default), sorted, or labels such as 3,1,4,0.", TASKS)
    ] = None,
    blur: Annotated[
        float | None,
        _option(
            "For blurry, the share of a task's rows outside its stretch. Default: 0.25.", TASKS
        ),
    ] = None,
    noise: Annotated[
        float | None, _option("The share of features shuffled in each training batch.", TASKS)
    ] = None,
    masking: Annotated[
        bool | None,
        _option(
            "Let only a task's own outputs compete in training, or all. Default: its own, but "
            "under the class protocol those seen so far.",
            TASKS,
        ),
    ] = None,
    pixels: Annotated[str | None, _option("standard (the default) or unit scale.", TASKS)] = None,
    pad: Annotated[int | None, _option("Black pixels to add on each side.", TASKS)] = None,
    heads: Annotated[
        list[str] | None,
        _option(
            "mlp, res, hcn or mhc:SHARE, each with optional +lwn, +bn or +ebm; or exact, ncm, lda "
            "or fecam, with optional settings as in exact:width=512. Repeat it for more. "
            "Default: mlp, hcn and mhc:0.7+lwn.",
            TRAINING,
            "--head",
        ),
    ] = None,
    methods: Annotated[
        list[str] | None,
        _option(
            "naive (the default), joint, er, der, er-ace, mir, gdumb, icarl, gem, agem, ewc, si, "
            "mas, l2, lwf, hat or FILE:CLASS, with optional settings as in der:memory=500,lr=0.03. "
            "Repeat it for more.",
            TRAINING,
            "--method",
        ),
    ] = None,
    lr: Annotated[list[float] | None, _option("Default: 0.01. Repeatable.", TRAINING)] = None,
    batch_size: Annotated[int | None, _option("Default: 10.", TRAINING)] = None,
    epochs: Annotated[int | None, _option("Passes over each task. Default: 1.", TRAINING)] = None,
    first_epochs: Annotated[int | None, _option("The same, for task 1 alone.", TRAINING)] = None,
    steps: Annotated[int | None, _option("Steps per task, in place of epochs.", TRAINING)] = None,
    optimizer: Annotated[
        str | None,
        _option(
            "sgd (the default), adam, adamw or adagrad, with optional settings as in "
            "sgd:momentum=0.9,weight_decay=1e-4.",
            TRAINING,
        ),
    ] = None,
    optimizer_state: Annotated[
        str | None, _option("keep (the default) or reset it between tasks.", TRAINING)
    ] = None,
    schedule: Annotated[
        str | None, _option("constant (the default), or cosine over each task.", TRAINING)
    ] = None,
    backbone: Annotated[
        str | None, _option("convnet, reduced-resnet18 or a timm model, trained too.", TRAINING)
    ] = None,
    augment: Annotated[
        bool | None, _option("Shift and mirror new and replayed pictures.", TRAINING)
    ] = None,
    hidden: Annotated[int | None, _option("The layers' width. Default: 100.", TRAINING)] = None,
    depth: Annotated[int | None, _option("Hidden layers. Default: 2.", TRAINING)] = None,
    gate_source: Annotated[
        str | None, _option("Gates read the input (the default) or previous layer.", TRAINING)
    ] = None,
    lwn: Annotated[
        str | None,
        _option("hidden, input or both. Default: hidden for pixels, else both.", TRAINING),
    ] = None,
    init: Annotated[str | None, _option("glorot (the default) or pytorch.", TRAINING)] = None,
    dropout: Annotated[
        float | None, _option("After each hidden layer. Default: 0.", TRAINING)
    ] = None,
    jobs: Jobs = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Train every combination of heads, methods and learning rates on a sequence of tasks."""
    given = {k: v for k, v in locals().items() if k not in NOT_EXPERIMENT_KEYS and v is not None}

    from perdure.bench.running import sweep
    from perdure.bench.running.experiment import Experiment
    from perdure.bench.scenarios.scenario import CHOICES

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
    _finish_with(out, group)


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
    _finish_with(out, groups[-1])


def _finish_with(out: Path, group: "Group") -> None:
    from perdure.bench.results import Section

    saved = f"Saved {out / 'summary.csv'}. For every table and figure: perdure report {out}"
    finish(out, [Section("run", group.title, [group])], saved)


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
) -> None:
    """Write one HTML page, Markdown and LaTeX tables, and PNG and PDF figures."""
    from perdure.bench.reporting import write_report

    with progress_bar() as bar:
        page = write_report(folder, bar, sd=sd)
    print(printable(str(page)))
    say("Beside it are tables.md, tables.tex and figures/.")


def _by_name(pairs: Sequence[str] | None, example: str) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs or ()]
    for name, _, value in split:
        if not value:
            raise PerdureError(f"Say what {name!r} stands in for, as in {example}.")
    return {name.strip(): value for name, _, value in split}
