"""The built-in defenses. Each module imports Keras only to build a layer, so that `--help` can list its options."""
