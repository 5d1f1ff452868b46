"""`perdure export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from perdure.cli import teaching_output as output
from perdure.cli.opening import TEACHING_PANEL, ModelPath, using

app = Typer()


@app.command(rich_help_panel=TEACHING_PANEL)
def export(
    path: ModelPath,
    out: Annotated[Path, Argument(metavar="OUT", help="The .onnx file, or the bundle's folder.")],
    bundle: Annotated[
        bool, Option("--bundle", help="Write a folder that predicts from raw inputs.")
    ] = False,
    int8: Annotated[
        bool, Option("--int8", help="Round the bundle's encoder: faster, and nearly the same.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Inputs on which to measure --int8's agreement.")
    ] = None,
) -> None:
    """Write an ONNX file from features to probabilities, or a bundle for perdure-runtime."""
    with using(path, bar=False) as model:
        agreement = model.export(out, bundle=bundle, int8=int8, check=check)
    classes = output.counted(len(model.classes), "class")
    if bundle:
        size = sum(file.stat().st_size for file in out.expanduser().rglob("*.*"))
        how = ""
        if agreement:
            inputs = "inputs" if check else "texts made from the classes' names"
            how = f" on {agreement.share:.1%} of {agreement.inputs:,} {inputs}"
        output.show(
            f"Saved {out} ({size / 1e6:,.1f} MB, {classes}). It agrees with the model{how}."
        )
    else:
        output.show(f"Saved {out}, from {model.description.n_features:,} features to {classes}.")
