import prefilter  # noqa: F401 (it configures TensorFlow, so it must be imported first)
