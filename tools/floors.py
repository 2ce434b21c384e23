"""The oldest version of each dependency. `make oldest-test` installs exactly these."""

# TensorFlow admits NumPy 1.26, but crashes on it.
OF_LITE = [
    "httptools>=0.6.4",
    "numpy>=2.0",
    "obstore>=0.8.2",
    "onnxruntime>=1.22",
    "orjson>=3.10",
    "prometheus-client>=0.20",
    "protobuf>=6.31.1",
    "tqdm>=4.66",
    "webencodings>=0.5.1",
]
OF_OPS = [*OF_LITE, "keras>=3.12", "pandas>=2.2.2", "pyarrow>=16", "tf2onnx>=1.17", "xopen>=2.1"]

if __name__ == "__main__":
    print(*(floor.replace(">=", "==") for floor in OF_OPS))
