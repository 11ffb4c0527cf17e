"""Sends image files to TF Serving: python -m defenselab.serving.client MODEL_URL FILE...

It needs only the standard library, so it can be copied into any program.
"""

import base64
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def predict(model_url: str, images: Iterable[bytes], timeout: float = 60) -> list[dict[str, Any]]:
    """For a URL such as http://localhost:8501/v1/models/digits, gives each PNG or JPEG file's outputs."""
    instances = [{"b64": base64.b64encode(image).decode()} for image in images]
    body = json.dumps({"signature_name": "predict_bytes", "instances": instances}).encode()
    request = urllib.request.Request(f"{model_url.rstrip('/')}:predict", body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.load(response)["predictions"]
    except urllib.error.HTTPError as error:
        raise OSError(f"The server answered {error.code}: {error.read().decode(errors='replace')}") from error


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        predictions = predict(sys.argv[1], [Path(name).read_bytes() for name in sys.argv[2:]])
    except OSError as error:
        sys.exit(f"error: {error}")
    for name, prediction in zip(sys.argv[2:], predictions, strict=True):
        print(f"{name}: {prediction['labels']} ({max(prediction['probabilities']):.1%})")
