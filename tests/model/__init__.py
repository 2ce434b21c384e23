"""The parts of the model test. `test_model.py` says how they fit together."""
