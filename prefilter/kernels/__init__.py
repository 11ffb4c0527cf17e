"""The filters on NumPy arrays, in numba. Nothing here imports Keras, which takes seconds to load."""
