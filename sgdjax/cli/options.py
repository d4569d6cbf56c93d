"""The commands' options, in groups that commands can share, and how lists in them are read."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass argument as options of their own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [parameter for name, parameter in own.items() if name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def regrouped(**values: Any) -> None:
        built = {
            name: group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
            for name, group in groups.items()
        }
        command(**built, **values)

    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


_data, _problem, _method, _run, _report = (
    functools.partial(_option, panel) for panel in ("Data", "Problem", "Methods", "Runs", "Report")
)
_plan, _verify = (functools.partial(_option, panel) for panel in ("Plan", "Verify"))

_FILE = (
    "A LIBSVM, CSV, TSV, Parquet, Excel, ARFF, NumPy or MATLAB file, or the name of a bundled "
    "data set. With none, a demonstration runs on breast_cancer."
)
File = Annotated[str | None, typer.Argument(help=_FILE)]
Files = Annotated[
    list[str] | None,
    typer.Argument(help=f"{_FILE} Over several, the methods are ranked.", metavar="FILE"),
]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    fetch: Annotated[bool, _data("Download FILE, a LIBSVM set such as a9a.", "--fetch")] = False
    target: Annotated[
        str | None, _data("The column to predict, by name or position.", metavar="COLUMN")
    ] = None
    test: Annotated[
        str | None,
        _data(
            "Rows to hold out, or 0. With --fetch, also 'published'.",
            metavar="FILE|FRACTION",
            show_default="0.2 to tune, else 0",
        ),
    ] = None
    split_seed: Annotated[int, _data("Which rows a --test fraction takes.")] = 0
    missing: Annotated[
        Literal["drop", "fill"] | None, _data("Drop rows with missing values, or fill them in.")
    ] = None
    drop: Annotated[list[str] | None, _data("A column to leave out.", metavar="COLUMN")] = None
    keep: Annotated[
        list[str] | None, _data("A column to use although it counts the rows.", metavar="COLUMN")
    ] = None
    categorical: Annotated[
        list[str] | None, _data("A column to expand into one for each value.", metavar="COLUMN")
    ] = None
    standardize: Annotated[
        bool | None,
        _data("Give features mean 0 and variance 1, but for 0/1 ones.", show_default="for tables"),
    ] = None
    standardize_indicators: Annotated[
        bool, _data("Standardise the 0/1 features too.", "--standardize-indicators")
    ] = False
    intercept: Annotated[
        bool | None, _data("Fit an intercept.", show_default="but for classes in LIBSVM files")
    ] = None
    penalize_intercept: Annotated[
        bool | None,
        _data("Make the intercept a column of ones, under --l2.", show_default="for classes"),
    ] = None
    normalize_rows: Annotated[bool, _data("Scale rows to length 1.", "--normalize-rows")] = False
    n_features: Annotated[int | None, _data("The width of a LIBSVM file.")] = None
    separator: Annotated[str | None, _data("Between a table's cells, such as ';' or tab.")] = None
    decimal: Annotated[str | None, _data("A table's decimal mark.")] = None
    header: Annotated[bool | None, _data("Whether a table's first row holds names.")] = None
    skip_rows: Annotated[int | None, _data("Lines to skip above a table.")] = None
    encoding: Annotated[str | None, _data("A table's encoding, if it is not UTF-8.")] = None


@dataclasses.dataclass(frozen=True)
class ProblemOptions:
    loss: Annotated[
        Literal["ridge", "huber", "poisson", "logistic", "softmax", "svm", "hinge", "squared-hinge"]
        | None,
        _problem(
            "ridge, huber, poisson, logistic, softmax, hinge (or svm) or squared-hinge.",
            metavar="NAME",
            show_default="by the labels",
        ),
    ] = None
    delta: Annotated[
        float | None, _problem("Where huber turns linear, in the target's units.", show_default="1")
    ] = None
    l2: Annotated[float | None, _problem("Adds l2/2 |w|^2.", show_default="1/n if linear")] = None
    l1: Annotated[float, _problem("Adds l1 |w|_1.")] = 0.0
    nonconvex: Annotated[float, _problem("Adds this times the sum of w^2/(1 + w^2).")] = 0.0
    float64: Annotated[bool, _problem("Run in double precision.", "--float64")] = False


@dataclasses.dataclass(frozen=True)
class ModelOptions(ProblemOptions):
    model: Annotated[
        str,
        _problem(
            "linear; mlp:64,64 for these hidden layers; cnn:16,32 for convolutions with these "
            "channels; or cnn:16,32:64 for both.",
            metavar="MODEL",
        ),
    ] = "linear"


@dataclasses.dataclass(frozen=True)
class TunedModelOptions(ModelOptions):
    l2: Annotated[
        str | None,
        _problem(
            "Adds l2/2 |w|^2. A range, such as 1e-6..1, is searched on validation rows.",
            metavar="RANGE",
            show_default="1/n if linear",
        ),
    ] = None  # type: ignore[assignment]


def _optimizers(default: str) -> Any:
    return _method(
        "Such as sgd, momentum, adam, polyak and lbfgs; Optax's, such as optax.adamw and "
        "optax.contrib.muon; and any of them averaged, such as averaged_sgd.",
        metavar="LIST",
        show_default=default,
    )


@dataclasses.dataclass(frozen=True)
class MethodOptions:
    """The methods of `tune`. `GridOptions` has those of `sweep`."""

    batch_size: Annotated[
        list[str] | None,
        _method("Such as 1,8,64.", metavar="LIST", show_default="those that could win"),
    ] = None
    learning_rate: Annotated[
        list[str] | None,
        _method(
            "A range to search, such as 1e-4..1, or a fixed value. For one optimizer only: "
            "adam=0.001.",
            metavar="RANGE",
            show_default="searched at any scale",
        ),
    ] = None
    optimizer: Annotated[list[str] | None, _optimizers("the recipes that suit the problem")] = None
    hyperparameter: Annotated[
        list[str] | None,
        _method("Such as rho=0.5..0.99 to search, or rho=0.9 to fix.", metavar="NAME=RANGE"),
    ] = None
    estimator: Annotated[
        list[str] | None,
        _method("Of minibatch, saga, svrg and sarah.", metavar="LIST", show_default="minibatch"),
    ] = None
    sampler: Annotated[
        list[str] | None,
        _method(
            "Of nice, shuffle, shuffle-once, cyclic, growing, replacement, independent, "
            "partition, single and full.",
            metavar="LIST",
            show_default="nice",
        ),
    ] = None
    importance: Annotated[
        list[str] | None,
        _method("Of uniform, smoothness, noise and both.", metavar="LIST", show_default="uniform"),
    ] = None
    importance_mix: Annotated[
        float, _method("The share of --importance; the rest is uniform, or noise for both.")
    ] = 0.5
    schedule: Annotated[
        list[str] | None,
        _method(
            "Of constant, linear, cosine, warmup-cosine, warmup-stable-decay, inverse-time and "
            "inverse-sqrt.",
            metavar="LIST",
            show_default="constant",
        ),
    ] = None


@dataclasses.dataclass(frozen=True)
class GridOptions(MethodOptions):
    batch_size: Annotated[
        list[str] | None,
        _method(
            "Such as 1,8,64, or 'optimal' with --tolerance.",
            metavar="LIST",
            show_default="1,8,64,256",
        ),
    ] = None
    learning_rate: Annotated[
        list[str] | None,
        _method(
            "Such as 0.1,0.3, 'theory' or 'switching'. For one optimizer only: adam=0.001,0.01.",
            metavar="LIST",
            show_default="a grid that suits the data",
        ),
    ] = None
    optimizer: Annotated[list[str] | None, _optimizers("sgd")] = None
    hyperparameter: Annotated[
        list[str] | None,
        _method("Such as rho=0.5,0.9, for each method that takes it.", metavar="NAME=LIST"),
    ] = None
    tolerance: Annotated[
        float | None,
        _method("For 'theory' and 'optimal': the squared distance to reach, over the start's."),
    ] = None
    bounds: Annotated[
        bool, _method("Plot the theorem's bound for numeric step sizes too.", "--bounds")
    ] = False


@dataclasses.dataclass(frozen=True)
class RunOptions:
    seeds: Annotated[int, _run("Runs for each setting.")] = 32
    epochs: Annotated[
        float | None, _run("The length of a run, in batches that add up to the data.")
    ] = None
    passes: Annotated[
        float | None,
        _run(
            "The work of a run, in gradient evaluations for each row, in place of --epochs.",
            show_default="20 epochs or passes",
        ),
    ] = None
    steps: Annotated[int | None, _run("The length of a run, in place of --epochs.")] = None
    metrics: Annotated[
        list[str] | None,
        _run(
            "What to record, such as loss, accuracy, gradient_norm, nonzeros and noise_scale.",
            metavar="LIST",
        ),
    ] = None
    out: Annotated[
        Path | None, _run("The folder to write to.", show_default="a new one in sgdjax-out")
    ] = None
    overwrite: Annotated[
        bool, _run("Replace a different or damaged result in --out.", "--overwrite")
    ] = False


@dataclasses.dataclass(frozen=True)
class SweepOptions(RunOptions):
    records: Annotated[int, _run("How many times a run's metrics are recorded.")] = 50
    spacing: Annotated[Literal["linear", "log"], _run("How the records are spread.")] = "linear"
    time: Annotated[bool, _run("Also measure the time to the target.", "--time")] = False


@dataclasses.dataclass(frozen=True)
class TuneOptions(RunOptions):
    budget: Annotated[
        float | None,
        _run(
            "The work of the search for each method and batch size, in runs.",
            show_default="by the number of settings",
        ),
    ] = None
    validation: Annotated[
        float | None,
        _run(
            "The share of the training rows that chooses the settings, or 0.",
            show_default="0.2 for a network or a range of --l2",
        ),
    ] = None
    early_stopping: Annotated[
        bool | None,
        _run("Keep each run's best record on those rows.", show_default="for a network"),
    ] = None
    minimize: Annotated[
        Literal["gradient-evaluations", "seconds"],
        _run("What to save on the way to the target. Seconds are timed on this device."),
    ] = "gradient-evaluations"


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    metric: Annotated[
        str | None, _report("What to tune and plot.", show_default="suboptimality, or loss")
    ] = None
    target_value: Annotated[
        float | None,
        _report(
            "Count the work to this value, and with tune, minimise it.",
            show_default="from the runs",
        ),
    ] = None
    baseline: Annotated[
        str | None, _report("The method to compare others with.", show_default="the best")
    ] = None
    format: Annotated[Literal["png", "pdf", "svg"], _report("The plots' file type.")] = "png"


@dataclasses.dataclass(frozen=True)
class PlanOptions:
    tolerance: Annotated[float, _plan("The mean squared distance to reach, over the start's.")] = (
        1e-3
    )
    minimize: Annotated[
        Literal["gradient-evaluations", "seconds"],
        _plan("What to save. Seconds are timed on this device."),
    ] = "gradient-evaluations"
    importance: Annotated[bool, _plan("Allow unequal probabilities for the rows.")] = True
    schedule: Annotated[bool, _plan("Allow the step size to change.")] = True
    effort: Annotated[float, _plan("Scales the work allowed for confirming.")] = 1.0
    verify: Annotated[
        bool, _verify("Run every method, and plot it with its prediction.", "--verify")
    ] = False
    seeds: Annotated[int, _verify("Runs for each method.")] = 32
    seconds: Annotated[float, _verify("About the most time that a method may take.")] = 30
    out: Annotated[Path, _verify("The folder for the plot.")] = Path("sgdjax-out")
    format: Annotated[Literal["png", "pdf", "svg"], _verify("The plot's file type.")] = "png"


def items(option: str, given: list[str] | None) -> list[str]:
    """The items of an option, given with commas, by repeating the option, or both."""
    listed = [item.strip() for text in given or () for item in text.split(",")]
    if "" in listed:
        raise ValueError(f"{option} has an empty item in {' '.join(given or ())!r}.")
    return list(dict.fromkeys(listed))


def choices(option: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    """The items of an option, which must be among `known`. A dash may stand for an underscore."""
    listed = list(dict.fromkeys(item.replace("-", "_") for item in items(option, given)))
    for item in listed:
        if item not in known:
            raise ValueError(f"{option} has no choice {item!r}. Choose from {', '.join(known)}.")
    return listed


def numbers(
    option: str, given: list[str] | None, kind: type, names: Collection[str]
) -> tuple[list[Any], list[str]]:
    """The numbers among the items of an option, in increasing order, and the `names` among them."""
    listed = items(option, given)
    values = set()
    for item in (item for item in listed if item not in names):
        try:
            values.add(kind(item))
        except ValueError:
            wanted = f"{'whole numbers' if kind is int else 'numbers'} with commas between them"
            raise ValueError(
                f"{option} takes {', or '.join([wanted, *names])}, but got {item!r}."
            ) from None
    return sorted(values), [item for item in listed if item in names]


def literals(option: str, given: list[str]) -> list[Any]:
    """The items of an option as numbers, true, false or none where they can be, or else text."""

    def literal(item: str) -> Any:
        try:
            return ast.literal_eval(item.capitalize())
        except (ValueError, SyntaxError):
            return item

    values = [literal(item) for item in items(option, given)]
    has_floats = any(isinstance(value, float) for value in values)
    return [float(value) if has_floats and type(value) is int else value for value in values]
