import subprocess
import sys

import numpy as np
import pytest
import references
from commands import ROOT, create_blobs, format_flags
from PIL import Image

from defenselab.cli.main import main
from defenselab.registries import create_defense


def test_a_directory_is_filtered_side_by_side(tmp_path):
    image = create_blobs(1, 0)[0]
    (tmp_path / "in/sub dir").mkdir(parents=True)
    Image.fromarray(image[0]).save(tmp_path / "in/sub dir/é.bmp")
    settings = format_flags(input=tmp_path / "in", output_dir=tmp_path / "out", defense="halftone")
    assert main(["filter", "--side_by_side", *settings]) == 0
    expected = np.hstack([image[0], 255 * references.halftone(image / np.float32(255))[0]])
    np.testing.assert_array_equal(Image.open(tmp_path / "out/sub dir/é.png"), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bilateral", {}), ("bilateral", {"method": "lattice", "sigma_space": 4}), ("halftone", {}), ("gaussian", {})],
)
def test_a_file_gets_the_layers_result_and_a_kernel_needs_no_keras(tmp_path, name, settings):
    image = create_blobs(1, 0)[0]
    Image.fromarray(image[0]).save(tmp_path / "a.png")
    code = "import sys; from defenselab.cli.main import main; main(); print('keras' in sys.modules)"
    arguments = format_flags(input=tmp_path / "a.png", output_dir=tmp_path / "out", defense=name, **settings)
    done = subprocess.run([sys.executable, "-c", code, "filter", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout.split()[-1], done.stderr[:11]) == (str(name == "gaussian"), "Device: CPU")
    expected = create_defense(name, **settings).build_layer(image.shape[1:])(image / np.float32(255))[0]
    np.testing.assert_allclose(Image.open(tmp_path / "out/a.png"), 255 * np.asarray(expected), atol=0.501)


def test_nothing_is_overwritten(tmp_path, capsys):
    for name in ("a.bmp", "a.png"):
        Image.fromarray(create_blobs(1, 0)[0][0]).save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for output_dir, message in ((tmp_path, "exists already"), (tmp_path / "out", "would both become")):
        assert main(["filter", *format_flags(input=tmp_path, output_dir=output_dir)]) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
