"""Apply a filter to image files, and write them as PNG."""

from pathlib import Path

from defenselab.cli.flags import Flags
from defenselab.options import Option


def define_flags(flags: Flags) -> None:
    flags.add(
        Option("input", str, None, "An image file or a directory. May be repeated."), required=True, repeated=True
    )
    flags.add(Option("output_dir", str, None, "Where to write the results. No file there is replaced."), required=True)
    flags.add(Option("side_by_side", bool, False, "Put the original to the left of each result."))
    flags.add_defense("bilateral")


def run_command(flags: Flags) -> int:
    from defenselab.filtering import filter_files

    inputs, output_dir = [Path(path).expanduser() for path in flags["input"]], Path(flags["output_dir"]).expanduser()
    count = filter_files(inputs, output_dir, flags.read_defense(), flags["side_by_side"])
    print(f"Filtered {count} images into {output_dir}.")
    return 0
