"""Measure a model's robustness, and write a report. The same command resumes."""

from pathlib import Path

from defenselab.cli.flags import Flags
from defenselab.config import EvalConfig, ModelConfig
from defenselab.options import Option
from defenselab.registries import ATTACKS
from prefilter.errors import InputError

_PER_MODEL_OPTIONS = [name for name in ModelConfig.__dataclass_fields__ if name != "defense"]


def define_flags(flags: Flags) -> None:
    model_help = (
        "A run directory, a .keras or .h5 file, a SavedModel directory, module:function or a pretrained name. "
        "Repeat it to compare several; give each preprocessing flag once for all, or once per model."
    )
    flags.add(Option("model", str, None, model_help), required=True, repeated=True)
    flags.add_config(EvalConfig, repeated=_PER_MODEL_OPTIONS, attacks=ATTACKS)
    for kind in ("clean", "robust"):
        flags.add(
            Option(f"min_{kind}_accuracy", float, None, f"Exit with 1 if {kind} accuracy is below this fraction.")
        )
    flags.add(
        Option("output_dir", str, None, "Default: RUN/eval, or a directory per config under it or under reports/.")
    )
    flags.add_defense("none", "Repeat it to compare several.")


def _read_entries(flags: Flags) -> list[tuple[str, EvalConfig]]:
    options, models, entries = flags.read_config(EvalConfig), flags["model"], []
    if options["attacks"]:
        names = tuple(dict.fromkeys(map(str.lower, options["attacks"])))
        options["attacks"] = () if names == ("none",) else names
    repeated = {name: options[name] for name in _PER_MODEL_OPTIONS if isinstance(options[name], list)}
    for name in (name for name, values in repeated.items() if len(values) not in (1, len(models))):
        raise InputError(f"Expected `{name}` once, or once for each of the {len(models)} models.")
    for index, model in enumerate(models):
        own = {name: values[index % len(values)] for name, values in repeated.items()}
        entries += [(model, EvalConfig(**options | own, defense=defense)) for defense in flags.read_defenses()]
    return entries


def run_command(flags: Flags) -> int:
    from defenselab.evaluation import evaluate
    from defenselab.report import text

    entries, failures = _read_entries(flags), []
    minimums = {kind: value for kind in ("clean", "robust") if (value := flags[f"min_{kind}_accuracy"]) is not None}
    for kind in (kind for kind, value in minimums.items() if not 0 <= value <= 1):
        raise InputError(f"Expected `min_{kind}_accuracy` to be a fraction from 0 to 1.")
    if "robust" in minimums and (entries[0][1].attacks == () or entries[0][1].attacker == "unaware"):
        raise InputError("`min_robust_accuracy` needs attacks to run, and an aware attacker.")
    output_dir = Path(flags["output_dir"] or evaluate.get_default_output_dir(entries)).expanduser()
    reports = []
    for report in evaluate.evaluate_models(entries, output_dir):
        reports.append(report)
        print(flags.to_flag_names(text.format_summary(report)), end="\n\n")
        if "robust" in minimums and report.inconclusive:
            failures.append(f"The audit of {report.model['name']} is inconclusive.")
        for kind in (kind for kind, minimum in minimums.items() if getattr(report, f"{kind}_accuracy") < minimum):
            failures.append(
                f"{report.model['name']} has a {kind} accuracy below {text.format_percent(minimums[kind])}%."
            )
    print(*text.format_paired_verdicts(reports), f"Report: {output_dir / 'report.html'}", *failures, sep="\n")
    return 1 if failures else 0
