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
) -> None:
    """Write an ONNX file from features to probabilities, or a bundle for perdure-runtime."""
    with using(path, bar=False) as model:
        model.export(out, bundle=bundle)
    classes = output.counted(len(model.classes), "class")
    if bundle:
        size = sum(file.stat().st_size for file in out.expanduser().rglob("*.*"))
        output.show(f"Saved {out} ({size / 1e6:,.1f} MB, {classes}). It agrees with the model.")
    else:
        output.show(f"Saved {out}, from {model.description.n_features:,} features to {classes}.")
