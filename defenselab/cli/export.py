"""Write a model as a SavedModel for TF Serving."""

import defenselab
from defenselab.cli.flags import Flags
from defenselab.config import ModelConfig
from defenselab.options import Option


def define_flags(flags: Flags) -> None:
    flags.add(Option("model", str, None, "A run directory, or a Keras model as in eval."), required=True)
    flags.add(
        Option("export_dir", str, None, "The served model's directory, with a subdirectory per version."), required=True
    )
    flags.add(Option("version", int, None, "Default: one more than the highest there."))
    flags.add(Option("report", str, None, "A report.json of this model, to summarize. Default: the run's own audit."))
    flags.add_config(ModelConfig)
    flags.add_defense("none")


def run_command(flags: Flags) -> int:
    options = flags.read_config(ModelConfig) | {
        name: flags[name] for name in ("model", "export_dir", "report", "version")
    }
    path = defenselab.export_model(**options, defense=flags.read_defense())
    has_summary = (path / "assets.extra" / "audit.json").exists()
    print(f"Exported and verified {path}, {'with its' if has_summary else 'without an'} audit summary.")
    return 0
