"""Run the papers' tables, with each value beside its audited one. The same command resumes."""

from pathlib import Path

from defenselab.cli.flags import Flags
from defenselab.config import TABLE_NAMES, DataConfig
from defenselab.options import Option
from prefilter.errors import InputError

_DEFAULT_DATASETS = {"mnist": "mnist", "cifar10": "cifar10", "imagenet": "imagenet2012"}


def define_flags(flags: Flags) -> None:
    table_help = f"all, none (only write the page), or some of {', '.join(TABLE_NAMES)}."
    flags.add(Option("table", tuple[str, ...], None, table_help), required=True)
    flags.add(Option("scale", str, "small", "small suits a CPU; full requires a GPU.", choices=("small", "full")))
    for name, default in _DEFAULT_DATASETS.items():
        flags.add(Option(name, str, default, "This dataset's location, as for --dataset in eval."))
    flags.add(Option("data_dir", str, None, "The data directory of TensorFlow Datasets."))
    flags.add(Option("label_file", str, None, "The label file of a flat `imagenet` directory."))
    flags.add(Option("work_dir", str, "runs/reproduce", "Where runs, reports and cached results are stored."))
    flags.add(
        Option("results_dir", str, None, "For result files. The page is this path plus .md. Default: WORK_DIR/results.")
    )


def run_command(flags: Flags) -> int:
    from defenselab.data.sources import resolve_paths
    from defenselab.experiments import page, tables
    from defenselab.experiments.runner import ExperimentRunner
    from defenselab.storage import files

    names = {("all",): TABLE_NAMES, ("none",): ()}.get(flags["table"], flags["table"])
    if not set(names) <= set(TABLE_NAMES):
        raise InputError(f"Expected `table` to be all, none or some of {', '.join(TABLE_NAMES)}. Received {names}.")
    work_dir, scale = Path(flags["work_dir"]).expanduser(), flags["scale"]
    results_dir = Path(flags["results_dir"] or work_dir / "results").expanduser().resolve()
    label_files = {"imagenet": flags["label_file"]}
    datasets = {
        name: resolve_paths(
            DataConfig(dataset=flags[name], data_dir=flags["data_dir"], label_file=label_files.get(name))
        )
        for name in _DEFAULT_DATASETS
    }
    page_path, runner = results_dir.with_name(f"{results_dir.name}.md"), ExperimentRunner(work_dir, datasets)
    if page_path.exists() and not page.is_generated(page_path):
        raise InputError(f"{page_path} is not a page that this command wrote. Choose another `results_dir`.")
    work_dir.mkdir(parents=True, exist_ok=True)
    for name in names:
        tables.run_table(name, scale, runner, results_dir)
    files.write_text(page_path, page.render_page(results_dir))
    print(f"Results: {page_path}")
    return 0
