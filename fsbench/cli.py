"""The command line. Each command imports what it needs, so that `--help` and reports never import JAX."""

import atexit
import contextlib
import functools
import gc
import json
import sys
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from .execution.options import (
    ExecutionOptions,
    RunRequest,
    Selection,
    SweepRequest,
    TuneRequest,
    parse_overrides,
)
from .records.schema import Model, RunRecord
from .report.focus import Focus
from .utils.console import log_message, log_tracebacks_and_warnings, print_line
from .utils.deadline import CommandTimeoutError, enforce_timeout
from .utils.errors import InputError, WorkerLostError


class _CommandGroup(TyperGroup):
    """Rejects a repeated option that takes one value, of which Typer would keep the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            parser = command.make_parser(command.context_class(command, parent=ctx))
            parameters: list[Any] = parser.parse_args(list(arguments))[2]
            for parameter in parameters:
                if parameters.count(parameter) > 1 and not (parameter.multiple or parameter.is_flag):
                    raise InputError(f"{parameter.opts[0]} is given more than once, but takes one value")
        return name, command, arguments


app = typer.Typer(
    cls=_CommandGroup,
    help="Compare neural network regularizers: fairly tuned, paired by seed, recorded in full.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _make_option(field: Any) -> Any:
    usage = field.json_schema_extra
    return Option(usage["flag"], metavar=usage["metavar"], help=field.description)


def _make_parameter(field: Any) -> Parameter:
    """Convert a field of `Options` to a Typer parameter. A tuple or dict becomes a repeatable option."""
    if field.alias == "jobs":
        return Parameter(
            "jobs", Parameter.KEYWORD_ONLY, default="auto", annotation=Annotated[str, _make_option(field)]
        )
    is_repeatable = get_origin(field.annotation) in (tuple, dict)
    annotation: Any = Annotated[list[str] if is_repeatable else field.annotation, _make_option(field)]
    default = Parameter.empty if field.is_required() else () if is_repeatable else field.default
    return Parameter(field.alias, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, an `Options` model, by one option for each of its fields."""
    first, *others = signature(command).parameters.values()
    fields = [field for field in first.annotation.model_fields.values() if field.alias]
    flags = {field.alias: field.json_schema_extra["flag"] for field in fields}

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def call_command(**values: Any) -> None:
        options = first.annotation.build({keyword: values.pop(keyword) for keyword in flags}, flags)
        if isinstance(options, ExecutionOptions) and options.requires_workers and not values.get("dry_run"):
            import jax

            # Inspecting a model or its weights starts JAX's backend, which would take memory from the workers' GPU.
            jax.config.update("jax_platforms", "cpu")
        command(options, **values)

    parameters = [*map(_make_parameter, fields), *(p.replace(kind=p.KEYWORD_ONLY) for p in others)]
    call_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return call_command


Plugins = Annotated[list[str] | None, _make_option(Selection.model_fields["plugins"])]
OutputDirectory = Annotated[Path, _make_option(ExecutionOptions.model_fields["output_directory"])]
Timeout = Annotated[float | None, _make_option(ExecutionOptions.model_fields["timeout_minutes"])]
Json = Annotated[bool, Option("--json", help="Print JSON instead of the table.")]
_SITE_HELP = "The directory for the leaderboard."
#: Dropped in this order until a table fits the terminal.
_OPTIONAL_COLUMNS = (
    "Backward transfer %",
    "auROC to FPR 0.5",
    "Settings",
    "ECE %",
    "NLL",
    "Seconds",
    "Forgetting %",
)


@app.command()
@_expand_options
def run(request: RunRequest, as_json: Json = False) -> None:
    """Train and test methods on tasks, with seeds from 0. Finished runs are skipped."""
    from .workflows.session import BenchmarkSession

    with _redirect_stdout_to_stderr():
        records = BenchmarkSession(request).run()
    if as_json:
        _print_json(records)
    else:
        _print_results(records)
        print_line(f"Records are in {request.output_directory / 'runs'}")
        if request.saved_kinds:
            print_line(f"The {' and '.join(request.saved_kinds)} are in {request.output_directory / 'saved'}")
    raise typer.Exit(int(any(record.status != "ok" for record in records)))


@app.command()
@_expand_options
def tune(
    request: TuneRequest,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Also write a plugin's `tuned` directory.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Search each method's settings on validation data. `run` then uses the winners."""
    from .report import render, tables
    from .tuning.tuner import is_search_successful
    from .workflows.export import tune_and_export
    from .workflows.session import BenchmarkSession

    with _redirect_stdout_to_stderr():
        tunings = tune_and_export(request, export) if export else BenchmarkSession(request).tune(request)
    if as_json:
        _print_json(tunings)
    else:
        render.print_table(tables.build_tuning_table(tunings))
    raise typer.Exit(int(not all(map(is_search_successful, tunings))))


@app.command()
@_expand_options
def sweep(request: SweepRequest) -> None:
    """Vary one or two settings around the tuned ones, and write a table and a figure. Nothing is ranked."""
    from .report import render
    from .workflows.sweep import execute_sweep

    with _redirect_stdout_to_stderr():
        points, tables = execute_sweep(request)
    for table in tables:
        render.print_table(table)
    raise typer.Exit(int(any(run.status == "failed" for point in points for run in point.runs)))


@app.command()
@_expand_options
def suite(
    options: ExecutionOptions,
    name: Annotated[
        str, Argument(metavar="FILE.toml|quick|paper|published", help="Your own suite, or a shipped one.")
    ],
    task_names: Annotated[
        list[str] | None, Option("--task", metavar="T[,T…]", help="Only these tasks, and no studies.")
    ] = None,
    site_directory: Annotated[Path, Option("--site", metavar="SITE", help=_SITE_HELP)] = Path("site"),
    dry_run: Annotated[bool, Option("--dry-run", help="List what is pending, cached and declined.")] = False,
) -> None:
    """Tune, run and write the leaderboard. Run it again to resume."""
    from .report import render
    from .workflows.suite import execute_suite, plan_suite
    from .workflows.suite_config import read_suite, select_tasks

    selected = select_tasks(read_suite(name), task_names) if task_names else read_suite(name)
    if dry_run:
        render.print_table(plan_suite(selected, options))
        return
    records, is_successful = execute_suite(selected, options, site_directory)
    _print_site_summary(records, site_directory)
    raise typer.Exit(int(not is_successful))


@app.command("list")
def list_plugins(plugins: Plugins = None, as_json: Json = False) -> None:
    """Show the methods and tasks, with their settings."""
    from .plugins.registry import Registry
    from .report import render
    from .workflows.listing import build_listing, build_listing_tables

    with _redirect_stdout_to_stderr():
        listing = build_listing(Registry(plugins or ()))
    for message in listing["problems"]:
        log_message(f"Skipped: {message}")
    if as_json:
        print(json.dumps(listing, indent=1))
    else:
        for table in build_listing_tables(listing):
            render.print_table(table)


@app.command()
def leaderboard(
    directories: Annotated[list[Path] | None, Argument(metavar="[DIR]...", help="Results of `run`.")] = None,
    site_directory: Annotated[Path, Option("--out", metavar="SITE", help=_SITE_HELP)] = Path("site"),
    published: Annotated[bool, Option("--published", help="Add the published baselines.")] = False,
    methods: Annotated[
        list[str] | None, Option("--method", metavar="M[,M…]", help="Show only these methods.")
    ] = None,
    tasks: Annotated[
        list[str] | None, Option("--task", metavar="T[,T…]", help="Show only these tasks.")
    ] = None,
    highlighted: Annotated[
        list[str] | None, Option("--highlight", metavar="M[,M…]", help="Emphasize these methods.")
    ] = None,
) -> None:
    """Write a web site, figures, Markdown, CSV and LaTeX from run records."""
    from .workflows.leaderboard import build_leaderboard

    names = methods or (), tasks or (), highlighted or ()
    records, focus = build_leaderboard(directories or (), published, site_directory, *names)
    _print_site_summary(records, site_directory, focus)


@app.command()
def new(
    kind: Annotated[Literal["method", "task"], Argument()],
    name: Annotated[str, Argument(help="Letters, digits and _.")],
) -> None:
    """Write NAME.py, a working method or task to edit."""
    from .plugins.scaffold import create_plugin_file

    path = create_plugin_file(kind, name)
    print_line(f"Wrote {path}. Edit it, then run: fsbench check {path}")


@app.command()
def check(
    file: Annotated[Path, Argument(metavar="FILE.py")],
    tasks: Annotated[
        list[str] | None, Option("--task", metavar="T[,T…]", help="Further tasks to check its methods on.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Test your own methods and tasks for common mistakes."""
    from .workflows.plugin_checks import check_file

    failure_count = 0
    for result in check_file(file, tasks or (), map(Path, plugins or ())):
        print_line(f"{'FAIL' if result.failure else 'ok  '} {result.subject}: {result.check}")
        if result.failure:
            failure_count += 1
            print_line(f"     {result.failure}")
    print_line(f"{failure_count} failed" if failure_count else "All checks passed")
    raise typer.Exit(int(failure_count > 0))


@app.command()
@_expand_options
def verify(
    selection: Selection,
    directories: Annotated[
        list[Path] | None,
        Argument(metavar="[DIR]...", help="Results to check, instead of the published ones."),
    ] = None,
    timeout_minutes: Timeout = None,
) -> None:
    """Rerun published results, and compare losses, penalties and scores."""
    from .report import render
    from .workflows.verification import PASSING_VERDICTS, verify_results

    with _redirect_stdout_to_stderr(), _enforce_timeout(timeout_minutes):
        table = verify_results(directories or [], selection)
    render.print_table(table)
    raise typer.Exit(int(any(row["Verdict"] not in PASSING_VERDICTS for row in table.rows)))


@app.command()
def study(
    name: Annotated[
        str, Argument(help="theorem1, context_size (Figure 3), norm (Figure 4) or cost (Table 4).")
    ],
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the study.")
    ] = None,
    output_directory: OutputDirectory = Path("results"),
    timeout_minutes: Timeout = None,
) -> None:
    """Run one of the paper's studies, and write its data and figure."""
    from .workflows.study import configure_study, execute_study

    with _enforce_timeout(timeout_minutes):
        summary = execute_study(configure_study(name, parse_overrides(overrides)), output_directory)
    for line in summary.to_string(index=False, float_format="{:.4g}".format).split("\n"):
        print_line(line)


@app.command()
def data(
    action: Annotated[Literal["show", "fetch"], Argument(help="`fetch` downloads what is missing.")] = "show",
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Data sets or tasks.")] = None,
    plugins: Plugins = None,
) -> None:
    """Verify the data on disk, or fetch it in advance for machines without a network."""
    from .plugins.registry import Registry
    from .report import render
    from .workflows.listing import build_data_table, select_data_sets

    data_sets = select_data_sets(Registry(plugins or ()), names or [])
    if action == "fetch":
        for files in data_sets:
            files.fetch(files.checksums)
    table = build_data_table(data_sets)
    render.print_table(table)
    if table.notes:
        raise InputError(table.notes[0])


def _enforce_timeout(minutes: float | None) -> contextlib.AbstractContextManager[None]:
    options = ExecutionOptions.build({"timeout_minutes": minutes}, {"timeout_minutes": "--timeout-minutes"})
    return enforce_timeout(options.timeout_minutes)


def _redirect_stdout_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Keep what a plugin prints out of the results on stdout."""
    return contextlib.redirect_stdout(sys.stderr)


def _print_json(records: Sequence[Model]) -> None:
    print(json.dumps([record.model_dump() for record in records], indent=1))


def _print_results(records: list[RunRecord], focus: Focus | None = None) -> None:
    from .report import render, tables

    for table in tables.build_result_tables(records, focus):
        render.print_table(table, _OPTIONAL_COLUMNS)
    print(f"\n{tables.INTERVALS}")


def _print_site_summary(records: list[RunRecord], site_directory: Path, focus: Focus | None = None) -> None:
    _print_results(records, focus)
    print_line(f"Open {site_directory / 'index.html'}. Markdown, CSV, LaTeX and figures are beside it.")


def main() -> None:
    # Importing JAX creates about a million long-lived objects. Scanning them repeatedly, and again at exit, is slow.
    gc.set_threshold(max(gc.get_threshold()[0], 50_000))
    atexit.register(gc.freeze)
    log_tracebacks_and_warnings()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="fsbench", standalone_mode=False))
    except CommandTimeoutError as error:
        message, exit_code = str(error), 124  # As timeout(1) exits.
    except (InputError, OSError, WorkerLostError) as error:
        message, exit_code = str(error), 1 if isinstance(error, WorkerLostError) else 2
    except typer.TyperException as error:
        message, exit_code = error.format_message(), 2
    log_message(" ".join(["fsbench:", *message.split()]))
    sys.exit(exit_code)
