"""Prove a radius within which each prediction cannot change, and write a report. The same command resumes."""

from pathlib import Path

from defenselab.cli.flags import Flags
from defenselab.config import CertifyConfig
from defenselab.options import Option


def define_flags(flags: Flags) -> None:
    model_help = "A model that has an ordered dither or, with `sigma`, any model as in eval."
    flags.add(Option("model", str, None, model_help), required=True)
    flags.add_config(CertifyConfig)
    output_help = "Default: RUN/certify, or a directory per config under it or under reports/."
    flags.add(Option("output_dir", str, None, output_help))
    flags.add_defense("none", "With `sigma`, it acts as the denoiser.")


def run_command(flags: Flags) -> int:
    from defenselab.certification.certify import certify_model
    from defenselab.evaluation.evaluate import get_default_output_dir
    from defenselab.report import text

    model, config = flags["model"], CertifyConfig(**flags.read_config(CertifyConfig), defense=flags.read_defense())
    output_dir = Path(flags["output_dir"] or get_default_output_dir([(model, config)], "certify")).expanduser()
    print(flags.to_flag_names(text.format_certificate(certify_model(model, config, output_dir))), end="\n\n")
    print(f"Report: {output_dir / 'certificate.html'}")
    return 0
