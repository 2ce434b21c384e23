"""What to compile, and how. Bazel loads this file, and setup.py runs it as Python."""

PROTOS = "protos/**/*.proto"
SOURCES = "kernels/**/*.cc"

# A library of its own, loaded on first use: tensorflow-cpu has no gRPC to link to.
GRPC_SOURCES = "kernels/grpc/**/*.cc"

# Compiled as one unit, because TensorFlow's op headers cost more than any of these files.
OP_SOURCES = "kernels/ops/**/*.cc"

COMPILE_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
    "-I.",
]

KERNELS_LINK_FLAGS = ["-ldl"]

# gRPC is spread over both of TensorFlow's libraries.
GRPC_LINK_FLAGS = ["-l:libtensorflow_cc.so.2"]
